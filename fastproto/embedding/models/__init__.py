"""Pretrained models from Hugging Face, each read as its authors document."""
