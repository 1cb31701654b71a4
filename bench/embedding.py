"""Time `embed` against each model's documented use, in float32, once the vectors agree to 1e-4.

"documented" is `SentenceTransformer.encode`, or a processor and its model on batches of 32 images;
the other rivals are the same calls at other batch sizes. The "loaded" cases time the work alone,
and the "named" ones also load the model on both sides. Models come from Hugging Face.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Contest, argument_parser, chosen, hold, require, show
from PIL import Image
from timing import Job
from torch import Tensor
from training import exactly, write_photographs

import fastproto as fp
from fastproto.utils.distributed import choose_device

MINILM, DINOV2 = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
CALLS = ("text", "images")  # suite.py's
WORDS = """please tell me what the weather is like in my town today and whether i should cancel a
    reservation transfer money between accounts or reschedule my unforgettable 7:45 flight"""


def sentences(count: int, words: int) -> list[str]:
    """Return different sentences, whose lengths are log-normal around `words`, as real ones are."""
    rng, vocabulary = np.random.default_rng(0), WORDS.split()
    lengths = np.ceil(rng.lognormal(np.log(words), 0.45, count)).astype(int)
    return [" ".join([*rng.choice(vocabulary, length), str(n)]) for n, length in enumerate(lengths)]


def text(count: int, words: int, args: Any, named: bool = False) -> Contest:
    from sentence_transformers import SentenceTransformer

    texts, device = sentences(count, words), choose_device(args.device)
    load = functools.partial(SentenceTransformer, MINILM, device=str(device))
    model = None if named else load()

    def documented(batch_size: int) -> np.ndarray:
        return (load() if model is None else model).encode(texts, batch_size=batch_size)

    def ours() -> Tensor:
        return fp.embed(texts, MINILM if named else model, device=device, progress=False).features

    sizes = () if named else (8,) if device.type == "cpu" else (128, 512)
    shape = f"{count} texts of about {words} words"
    return Contest(shape, {"list": ours}, functools.partial(checked, documented, sizes, device))


def images(count: int, folder: Path, args: Any, named: bool = False) -> Contest:
    from transformers import AutoImageProcessor, AutoModel

    root, device = Path(tempfile.mkdtemp(dir=folder)), choose_device(args.device)
    paths = write_photographs(root, count)

    def load() -> tuple[Any, Any]:
        return AutoImageProcessor.from_pretrained(DINOV2), AutoModel.from_pretrained(DINOV2).to(
            device
        )

    loaded = None if named else load()

    @torch.inference_mode()
    def documented(batch_size: int) -> Tensor:
        (processor, model), parts = loaded or load(), []
        for first in range(0, count, batch_size):
            batch = [Image.open(path) for path in paths[first : first + batch_size]]
            parts.append(model(**processor(batch, return_tensors="pt").to(device)).pooler_output)
        return torch.cat(parts).cpu()

    def ours() -> Tensor:
        return fp.embed(
            root, loaded[1] if loaded else DINOV2, device=device, progress=False
        ).features

    sizes = () if named else (2,) if device.type == "cpu" else (128,)
    rivals = functools.partial(checked, documented, sizes, device)
    return Contest(f"{count} JPEGs of 500x375", {"folder": ours}, rivals)


def checked(
    documented: Callable[[int], Any], sizes: tuple[int, ...], device: torch.device, found: Tensor
) -> dict[str, Job]:
    names = {"documented": 32} | {f"batches of {size}": size for size in sizes}
    jobs = {name: exactly(functools.partial(documented, n), device) for name, n in names.items()}
    require(np.allclose(found, jobs["documented"](), rtol=0, atol=1e-4), "the vectors")
    return jobs


def drawn_contest(call: str, draw: Any, folder: Path, args: Any) -> Contest:
    """Return one of CALLS at a shape from suite.py's `Draw`."""
    if call == "text":
        return text(draw(8, 300, 3000), draw(4, 12), args)
    return images(draw(1, 6, 60), folder, args)


def main() -> None:
    args, rows = argument_parser(__doc__).parse_args(), []
    more = 1 if args.device.type == "cpu" else 30
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            "sentences-loaded": functools.partial(text, 200 * more, 8),
            "paragraphs-loaded": functools.partial(text, 24 * more, 40),
            "sentences-named": functools.partial(text, 32 * more, 8, named=True),
            "images-loaded": functools.partial(images, 24 * more, Path(folder)),
            "images-named": functools.partial(images, 24 * more, Path(folder), named=True),
        }
        for name, make in chosen(cases, args.only).items():
            rows += hold(name, make(args), choose_device(args.device), budget=2)
    show(rows, args)


if __name__ == "__main__":
    main()
