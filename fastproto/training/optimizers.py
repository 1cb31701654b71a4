"""The optimiser and the schedule of its learning rate."""

import math
from typing import Any

import torch
from torch import nn

from fastproto.training.recipe import Recipe


def build_optimizer(recipe: Recipe, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"weight_decay": recipe.weight_decay, "fused": True}
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(weights, recipe.learning_rate, recipe.momentum or 0.0, **options)
    adam = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
    return adam(weights, recipe.learning_rate, **options)


def learning_rate_at(recipe: Recipe, step: int, steps: int, period: int) -> float:
    """Return the rate of one of `steps`, where `period` steps make an episode or an epoch."""
    if recipe.schedule == "cosine":
        return recipe.learning_rate * (1 + math.cos(math.pi * step / steps)) / 2
    span = recipe.halve_every * period
    return recipe.learning_rate * 0.5 ** (step // span if span else 0)
