"""The standard image sets, and the one call that loads any set."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fastproto.embedding.downloads import read_cifar100, read_omniglot
from fastproto.embedding.folders import read_folder
from fastproto.embedding.images import ImageSet
from fastproto.embedding.sizes import Size, image_size

Data = str | os.PathLike[str] | ImageSet


def _holding_out(val: str, test: str) -> Callable[[str], str]:
    """Return a class's part, from lists of classes or of the folders that hold them."""
    parts = dict.fromkeys(val.split(), "val") | dict.fromkeys(test.split(), "test")
    return lambda name: parts.get(name) or parts.get(name.partition("/")[0], "train")


# Vinyals et al. 2016
_OMNIGLOT_VAL = "Armenian Bengali Early_Aramaic Hebrew Mkhedruli_(Georgian)"
_OMNIGLOT_TEST = """Gurmukhi/character42 Gurmukhi/character43 Gurmukhi/character44
    Gurmukhi/character45 Kannada Keble Malayalam Manipuri Mongolian Old_Church_Slavonic_(Cyrillic)
    Oriya Sylheti Syriac_(Serto) Tengwar Tibetan ULOG"""
# Bertinetto et al. 2019
_CIFAR_FS = _holding_out(
    val="""beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle
        otter sea shark television tractor""",
    test="""baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail
        sweet_pepper table telephone wardrobe whale woman worm""",
)
# Oreshkin et al. 2018; a line is a superclass.
_FC100 = _holding_out(
    val="""bear leopard lion tiger wolf
        camel cattle chimpanzee elephant kangaroo
        crab lobster snail spider worm
        hamster mouse rabbit shrew squirrel""",
    test="""beaver dolphin otter seal whale
        bee beetle butterfly caterpillar cockroach
        fox porcupine possum raccoon skunk
        baby boy girl man woman""",
)


class Conventions(NamedTuple):
    """How the papers train and test on a set. These are the defaults."""

    ways: int = 20
    shots: int = 5
    queries: int = 15
    episodes: int = 10_000
    rotations: bool = False
    test_ways: int = 5
    test_shots: int = 10  # the largest


class Standard(NamedTuple):
    read: Callable[[Path | None, Size | None, int | None, bool], ImageSet]
    part_of: Callable[[str], str] | None  # None if the user's copy says
    conventions: Conventions


def _omniglot(root: Path | None, size: Size | None, bits: int | None, progress: bool) -> ImageSet:
    return read_omniglot(root, size or (28, 28))


def _cifar100(root: Path | None, size: Size | None, bits: int | None, progress: bool) -> ImageSet:
    return read_cifar100(root)


def _imagenet(root: Path | None, size: Size | None, bits: int | None, progress: bool) -> ImageSet:
    if root is None:
        raise ValueError("ImageNet's images cannot be downloaded; give your own copy as the root")
    return read_folder(root, size or (84, 84), bits, progress)


_CHARACTERS = Conventions(60, 1, 5, 30_000, rotations=True, test_ways=20, test_shots=5)
STANDARD_SETS = {
    "omniglot": Standard(_omniglot, _holding_out("", _OMNIGLOT_TEST), _CHARACTERS),
    "omniglot-val": Standard(_omniglot, _holding_out(_OMNIGLOT_VAL, _OMNIGLOT_TEST), _CHARACTERS),
    "cifar-fs": Standard(_cifar100, _CIFAR_FS, Conventions()),
    "fc100": Standard(_cifar100, _FC100, Conventions()),
    "mini-imagenet": Standard(_imagenet, None, Conventions(episodes=50_000)),
    "tiered-imagenet": Standard(_imagenet, None, Conventions(episodes=50_000)),
}


def conventions_of(images: ImageSet) -> Conventions:
    return STANDARD_SETS[images.name].conventions if images.name in STANDARD_SETS else Conventions()


def load_images(
    data: Data,
    *,
    root: str | os.PathLike[str] | None = None,
    size: int | Size | None = None,
    bits: int | None = None,
    progress: bool = True,
) -> ImageSet:
    """Load an image set, downloading and decoding it only the first time.

    Args:
        data: a standard set's name, a folder of class folders, or an .npz file of images.
        root: your own copy of a standard set: its archive, its folder or an .npz file.
        size: what image files are scaled and cropped to, as a side or (height, width). The default
            is the standard set's, or 84, or less if every image is smaller. Arrays keep their size.
        bits: how many bits of 16-bit files are in use. The default is the fewest of 8, 10, 12, 14
            and 16 that hold them all.
        progress: show a bar while decoding.

    Returns:
        The images as one uint8 array, with their classes and any class split.

    Raises:
        ValueError: an image is damaged, or the folder has no folders of classes.
        OSError: the data is not found, or cannot be downloaded.

    Example:
        >>> print(fp.load_images("birds/", size=84))
    """
    if not isinstance(data, str | os.PathLike | ImageSet):
        raise TypeError(
            f"data must be a standard set's name, a path or an ImageSet, not {type(data).__name__}"
        )
    shape = None if size is None else image_size(size)
    name = standard_name(data)
    if name is not None:
        return _load_standard(name, None if root is None else Path(root), shape, bits, progress)
    if root is not None:
        raise ValueError(f"root locates one of {tuple(STANDARD_SETS)}, but data is {data!r}")
    if isinstance(data, ImageSet):
        return data
    path = Path(data)
    if not path.exists():
        raise FileNotFoundError(
            f"{data} is not a file, a folder or a standard set ({', '.join(STANDARD_SETS)})"
        )
    return read_folder(path, shape, bits, progress) if path.is_dir() else ImageSet.load(path)


def standard_name(data: Data) -> str | None:
    """Match "miniImageNet" and "CIFAR_FS" too, unless the user has a folder called that."""
    if not isinstance(data, str) or (data not in STANDARD_SETS and os.path.exists(data)):
        return None
    spelt = data.lower().replace("-", "").replace("_", "")
    return next((name for name in STANDARD_SETS if name.replace("-", "") == spelt), None)


def _load_standard(
    name: str, root: Path | None, size: Size | None, bits: int | None, progress: bool
) -> ImageSet:
    read, part_of, _ = STANDARD_SETS[name]
    if root is not None and not root.exists():
        raise FileNotFoundError(f"the root of {name}, {root}, does not exist")
    packed = root is not None and root.suffix == ".npz"
    images = ImageSet.load(root) if root and packed else read(root, size, bits, progress)
    split = [part_of(str(label)) for label in images.class_names] if part_of else images.split
    if split is None or (packed and "test" not in split):
        raise ValueError(f"{root} is not a copy of {name}: it has none of that set's test classes")
    return images.with_split(split, name)
