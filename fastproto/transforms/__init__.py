"""Cheap transforms of the features that make the prototype classifier better."""

from fastproto.transforms.base import Chain, Transform
from fastproto.transforms.steps import EST, L2, LDA, PCA, Center, Whiten

__all__ = ["EST", "L2", "LDA", "PCA", "Center", "Chain", "Transform", "Whiten"]
