"""The old path of `load_images`, until the package exports the new one."""

from fastproto.embedding.datasets import load_images

__all__ = ["load_images"]
