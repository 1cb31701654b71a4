"""Files to plain arrays and back."""
