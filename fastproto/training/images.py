"""The old path of `ImageSet`, until the package exports the new one."""

from fastproto.embedding.images import ImageSet

__all__ = ["ImageSet"]
