"""Classifiers that are trained on each episode's supports, for all episodes at once."""

from fastproto.heads.base import Head
from fastproto.heads.baseline import Baseline, BaselinePlusPlus
from fastproto.heads.probes import Logistic, Ridge

__all__ = ["Baseline", "BaselinePlusPlus", "Head", "Logistic", "Ridge"]
