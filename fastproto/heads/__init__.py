"""Classifiers that are fitted on supports: for many episodes at once, or for one to deploy."""

from fastproto.episodes.rows import State, Support
from fastproto.heads.auto import Auto
from fastproto.heads.base import Head, LinearHead
from fastproto.heads.baseline import Baseline, BaselinePlusPlus
from fastproto.heads.function import Function
from fastproto.heads.kernel import Kernel
from fastproto.heads.logistic import Logistic
from fastproto.heads.neighbours import KNN, Matching
from fastproto.heads.pipeline import Pipeline
from fastproto.heads.prior import ClassPrior
from fastproto.heads.prototype import Prototype
from fastproto.heads.ridge import Ridge
from fastproto.heads.transductive import (
    BDCSPN,
    OSLO,
    PTMAP,
    TIM,
    AlphaTIM,
    LaplacianShot,
    SoftKMeans,
)
from fastproto.transforms.per_episode import EpisodeTransform

__all__ = [
    "BDCSPN",
    "KNN",
    "OSLO",
    "PTMAP",
    "TIM",
    "AlphaTIM",
    "Auto",
    "Baseline",
    "BaselinePlusPlus",
    "ClassPrior",
    "EpisodeTransform",
    "Function",
    "Head",
    "Kernel",
    "LaplacianShot",
    "LinearHead",
    "Logistic",
    "Matching",
    "Pipeline",
    "Prototype",
    "Ridge",
    "SoftKMeans",
    "State",
    "Support",
]
