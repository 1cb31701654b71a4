"""Which rows each episode holds."""
