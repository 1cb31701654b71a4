"""The papers' experiments, each from images to its tables."""
