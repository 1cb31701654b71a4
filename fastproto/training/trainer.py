"""One optimisation step, for every method, device and number of ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastproto.embedding.feed import ImageFeed, send
from fastproto.embedding.hardware import autocast, reseed
from fastproto.embedding.images import ImageSet
from fastproto.training.backbones import build_backbone
from fastproto.training.graphs import Graphed
from fastproto.training.objectives import build_objective
from fastproto.training.optimizers import build_optimizer, learning_rate_at
from fastproto.training.recipe import Recipe
from fastproto.training.runs import load_weights
from fastproto.utils.distributed import rank_and_world_size, sum_over_ranks


class Trainer:
    """The state of a run on its device. It reseeds torch, so use it inside `working_on(device)`.

    Args:
        module: the user's backbone, unless the recipe names one that is built in.
        compile: use torch.compile. The default is to, for a built-in backbone on a GPU.
    """

    def __init__(
        self,
        recipe: Recipe,
        images: ImageSet,
        device: torch.device,
        module: nn.Module | None = None,
        compile: bool | None = None,
    ) -> None:
        self.recipe, self.device = recipe, device
        reseed(device, recipe.seed)
        if module is None:
            with torch.device("cpu"):  # so that a seed gives the same weights for every device
                module = build_backbone(recipe.backbone, recipe.channels, recipe.size)
        self.encoder = recipe.encoder(module).to(device).train()
        rows, width = images.rows("train"), self.encoder.feature_width()
        with torch.device("cpu"):
            self.objective = build_objective(recipe, images.labels[rows], width)
        self.objective.to(device)
        self.align_ranks()
        self._feed = ImageFeed(images.images, rows, device)

        weights = _trainable(module) + list(self.objective.parameters())
        self._sums = _share_gradients(weights)
        self._optimizer = build_optimizer(recipe, weights)

        gpu = device.type == "cuda"
        compile = gpu and recipe.built_in if compile is None else compile
        self._encode = torch.compile(self.encoder) if compile else self.encoder
        # A user's module may read values on the host, which a graph would freeze.
        graphed = gpu and (recipe.built_in or compile)
        self._backward: Callable[..., None] = (
            Graphed(self._gradients) if graphed else self._gradients
        )

    def learning_rate(self, step: int) -> float:
        return learning_rate_at(self.recipe, step, self.objective.steps, self.objective.period)

    def step(self, step: int) -> Tensor:
        """Take the step, and return its loss and accuracy [2] without waiting for the device."""
        # Dropout and augmentation then depend on no earlier step, so a checkpoint needs no state.
        reseed(self.device, self.recipe.seed, step, rank_and_world_size()[0])
        rows, *targets = self.objective.batch(step)
        self._backward(self._feed[rows], *(send(target, self.device) for target in targets))
        if self.recipe.ranks > 1:
            sum_over_ranks(self._sums.div_(self.recipe.ranks))
        self._optimizer.param_groups[0]["lr"] = self.learning_rate(step)
        self._optimizer.step()
        return self._sums[-2:].clone()

    def _gradients(self, pixels: Tensor, *targets: Tensor) -> None:
        self._sums.zero_()
        with torch.enable_grad():
            with autocast(self.device, self.recipe.precision):
                features = self._encode(pixels)
            loss, accuracy = self.objective(features, *targets)
        loss.backward()
        torch.stack([loss.detach(), accuracy.detach()], out=self._sums[-2:])

    def align_ranks(self) -> None:
        """Give every rank the first's network; running statistics drift apart in training."""
        if self.recipe.ranks > 1:
            for tensor in (*self.encoder.parameters(), *self.encoder.buffers()):
                dist.broadcast(tensor.detach(), 0)

    def state(self) -> dict[str, Any]:
        return {
            "weights": self.encoder.backbone.state_dict(),
            "head": self.objective.state_dict(),
            "optimizer": self._optimizer.state_dict()["state"],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        load_weights(self.encoder.backbone, state["weights"])
        load_weights(self.objective, state["head"])
        self._optimizer.load_state_dict(
            self._optimizer.state_dict() | {"state": state["optimizer"]}
        )

    def weights_are_finite(self) -> bool:
        """Look at the parameters only, since a buffer may be a mask that holds infinities."""
        weights = self._optimizer.param_groups[0]["params"]
        return bool(torch.stack([weight.isfinite().all() for weight in weights]).all())


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("the backbone has no parameters to train; `extract` takes a frozen one")
    if other := {weight.dtype for weight in weights} - {torch.float32}:
        raise TypeError(
            f"the backbone's parameters must be float32, not {other.pop()}; call its .float(), "
            "and choose the arithmetic with precision="
        )
    return weights


def _share_gradients(weights: list[nn.Parameter]) -> Tensor:
    """Make every gradient a view of one buffer, which ends with the loss and the accuracy.

    One kernel clears it, one message averages it over the ranks, and every graph writes to it.
    """
    sizes = [weight.numel() for weight in weights]
    buffer = weights[0].new_zeros(sum(sizes) + 2)
    for weight, part in zip(weights, buffer[:-2].split(sizes), strict=True):
        weight.grad = part.as_strided(weight.shape, torch.empty_like(weight).stride())
    return buffer
