"""`evaluate`, `compare` and `diagnose`, over one set-up and one runner."""
