"""Heads that classify an episode's queries together. csrc/transductive/ runs them on a CPU."""

from fastproto.heads.transductive.alpha_tim import AlphaTIM
from fastproto.heads.transductive.bd_cspn import BDCSPN
from fastproto.heads.transductive.laplacian_shot import LaplacianShot
from fastproto.heads.transductive.oslo import OSLO
from fastproto.heads.transductive.pt_map import PTMAP
from fastproto.heads.transductive.soft_kmeans import SoftKMeans
from fastproto.heads.transductive.tim import TIM

__all__ = ["BDCSPN", "OSLO", "PTMAP", "TIM", "AlphaTIM", "LaplacianShot", "SoftKMeans"]
