"""From images to a trained backbone, its features and the papers' tables."""
