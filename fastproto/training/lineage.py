"""What a run takes from an earlier one: its network, and which classes that has seen."""

import copy
import os
from collections.abc import Mapping, Set
from typing import Any

from torch import nn

from fastproto.embedding.images import ImageSet
from fastproto.training.backbones import built_in_name
from fastproto.training.defaults import network_options
from fastproto.training.runs import Run, load_weights, open_run, read_best
from fastproto.utils.checks import first_few
from fastproto.utils.distributed import on_first_rank

Init = Run | str | os.PathLike[str]
Split = Mapping[Any, str]  # each class's part, by its name


def init_path(init: Init) -> str:
    if not isinstance(init, Run | str | os.PathLike):
        raise TypeError(f"init must be a run or the path of one, not {type(init).__name__}")
    return os.path.abspath(init.path if isinstance(init, Run) else init)


def start_from(init: Init, asked: dict[str, Any]) -> tuple[dict[str, Any], nn.Module, Split]:
    """Return the options completed from `init`, a network with its weights, and its split."""
    backbone = asked.get("backbone")
    module = backbone if isinstance(backbone, nn.Module) else None
    if not isinstance(init, Run):
        init = open_run(init, on_first_rank(lambda: read_best(init_path(init))), module)
        module = init.backbone
    elif module is None:
        module = copy.deepcopy(init.backbone)
    else:
        load_weights(module, init.backbone.state_dict())
    if isinstance(backbone, str) and built_in_name(backbone) != init.recipe.backbone:
        raise ValueError(f"the run in {init.path} has a {init.recipe.backbone}, not a {backbone}")
    own = {} if init.recipe.built_in else {"backbone": module}
    return network_options(init.recipe) | own | asked, module, init.split


def hold_out_classes(images: ImageSet, earlier: Split) -> ImageSet:
    """Return the images with a split. Without their own, `earlier`'s classes keep their parts."""
    if images.split is not None:
        return images
    parts = images.with_held_out_classes().parts()
    assert parts is not None
    if same_classes(list(parts), earlier.keys()):
        parts = {name: earlier.get(name, part) for name, part in parts.items()}
    return images.with_split(list(parts.values()))


def inherited_split(split: Split, earlier: Split) -> dict[Any, str]:
    """Return `split` with the named classes that the earlier run trained on, which stay seen."""
    if seen := seen_classes(split, earlier, ("val", "test")):
        raise ValueError(
            f"the initial run trained on classes called {first_few(seen, len(seen))}, which these "
            "images hold out, so their scores would be too high. If only the names are the same, "
            "pass backbone=fastproto.load_run(...).backbone in place of init"
        )
    trained = {x: part for x, part in earlier.items() if part == "train" and isinstance(x, str)}
    return {**trained, **split}


def seen_classes(split: Split, earlier: Split, parts: tuple[str, ...]) -> list[Any]:
    """Return the classes that are in `parts` now, and were trained on earlier."""
    if not same_classes(list(split), earlier.keys()):
        return []
    return [name for name, part in split.items() if part in parts and earlier.get(name) == "train"]


def same_classes(names: list[Any], known: Set[Any]) -> bool:
    """One shared name is enough, but sets that merely number their classes share many."""
    numbers = {name for name in known if not isinstance(name, str)}
    return numbers == set(names) or any(isinstance(name, str) and name in known for name in names)
