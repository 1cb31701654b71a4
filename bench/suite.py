"""Time every feature through each interface, at three sizes, on shapes drawn from a seed.

Each row is set against the fastest plain-PyTorch or scikit-learn way that its contest knows, after
its answer is checked. "first ms" is the contest's first call, which in a feature's first row
includes its imports and compilation. "% of limit" is the time that the job's multiply-adds or its
bytes would take at the rates measured here, whichever is longer, as a share of the time taken. It
passes 100 where fastproto avoids multiply-adds, or the data stay in the caches.
"""

import functools
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import classifier
import embedding
import episodes
import heads
import loading
import loss
import many_ways
import numpy as np
import protocols
import training
import transductive
import transforms
import workflows
from common import Contest, argument_parser, chosen, hold, show
from episodes import Case
from limits import bandwidth, multiply_add_rate

SIZES = ("tiny", "usual", "10x")


class Draw:
    """Numbers near those given for each size, so that no shape is one that was tuned for."""

    def __init__(self, seed: int, feature: str, size: str) -> None:
        self._rng = np.random.default_rng([seed, zlib.crc32(f"{feature} {size}".encode())])
        self.place = SIZES.index(size)

    def __call__(self, tiny: int, usual: int, large: int | None = None) -> int:
        middle = (tiny, usual, large or usual)[self.place]
        return round(middle * self._rng.uniform(0.75, 1.33))

    def bank(self) -> tuple[list[int], int]:
        """Return class sizes and a width. Ten times the usual has ten times the rows."""
        return [self(36, 300, 1000)] * self(7, 24, 80), self(12, 512)

    def sweep(self, episodes: int = 10_000) -> Case:
        shots = range(1, self(3, 10) + 1)
        count = (100, episodes, episodes * 3)[self.place]
        return Case(*self.bank(), self(3, 5, 9), shots, self(4, 15), count)

    def one_shot_count(self, episodes: int) -> Case:
        return self.sweep(episodes)._replace(shots=[self(2, 5)])

    def whole_pool(self) -> Case:
        classes, shots = self(5, 60, 190), [1, self(3, 5), self(8, 12)]
        return Case([self(20, 100)] * classes, self(12, 512), classes, shots, self(5, 30), 100)

    def batch(self, is_single: bool) -> tuple[int, ...]:
        if is_single:
            return 1, self(3, 10, 32), self(1, 5), self(2, 15), self(8, 640)
        return self(1, 1, 10), self(3, 15), self(1, 5), self(2, 15), self(8, 1024)


def features(folder: Path, args: Any) -> dict[str, Callable[[Draw], Contest]]:
    def protocol(kind: str, draw: Draw) -> Contest:
        if kind in ("whole-pool", "skewed"):
            return protocols.contest(kind, draw.whole_pool(), args)
        return protocols.contest(
            kind, draw.sweep(10_000 if kind in protocols.AGAINST_TORCH else 2000), args
        )

    def head(name: str, draw: Draw) -> Contest:
        if name in transductive.RIVALS:
            return transductive.contest(name, draw.one_shot_count(600), args)
        return heads.contest(
            name, draw.one_shot_count(600) if name in heads.BY_SGD else draw.sweep(1000), args
        )

    def by_default(name: str, draw: Draw) -> Contest:
        return workflows.comparing_by_default(draw.sweep(1000), args, has_base=name == "base")

    def step(call: str, draw: Draw) -> Contest:
        return loss.contest(call, draw.batch(call in loss.PEERS), args)

    def fit(kind: str, draw: Draw) -> Contest:
        return transforms.fitting(kind, *draw.bank(), args)

    def apply(name: str, draw: Draw) -> Contest:
        return transforms.applying(name, *draw.bank(), args)

    def classify(call: str, draw: Draw) -> Contest:
        return classifier.contest(call, draw(4, 100, 320), draw(5, 100, 320), draw(12, 512), args)

    def load(name: str, draw: Draw) -> Contest:
        return loading.contest(folder / name, draw(100, 5000, 50_000), draw(12, 384))

    def cold(command: str, draw: Draw) -> Contest:
        case = Case(*draw.bank(), 5, range(1, 11), 15, (100, 10_000, 30_000)[draw.place])
        return workflows.starting_cold(command, folder, case, args)

    families = [
        ("", lambda _, draw: episodes.contest(draw.sweep(), args), ["evaluate"]),
        ("", protocol, protocols.PROTOCOLS),
        ("head-", head, [*heads.METHODS, *transductive.RIVALS]),
        (
            "many-ways-",
            lambda name, draw: many_ways.drawn_contest(name, draw, args),
            ["ridge", "logistic"],
        ),
        ("", lambda _, draw: workflows.comparing(draw.sweep(3000), args), ["compare"]),
        ("compare-", by_default, ["base", "no-base"]),
        (
            "compare-",
            lambda _, draw: workflows.comparing_models(draw.sweep(3000), args),
            ["models"],
        ),
        (
            "",
            lambda _, draw: workflows.diagnosing(draw.sweep()._replace(ways=2), args),
            ["diagnose"],
        ),
        ("", step, ["loss", "logits", "prototypes", *loss.PEERS]),
        ("", lambda _, draw: workflows.sampling(draw.one_shot_count(500), args), ["sampler"]),
        ("fit-", fit, ["class_stats", "est", "lda", "pca", "whiten"]),
        ("apply-", apply, ["l2", "center", "pca"]),
        ("classifier-", classify, classifier.CALLS),
        ("load-", load, loading.BARE),
        ("images-", lambda call, draw: training.drawn_contest(call, draw, args), training.CALLS),
        (
            "embed-",
            lambda call, draw: embedding.drawn_contest(call, draw, folder, args),
            embedding.CALLS,
        ),
        ("cold-", cold, ["import", "evaluate", "fit", "predict"]),
    ]
    return {
        prefix + name: functools.partial(make, name)
        for prefix, make, names in families
        for name in names
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    args, rows = parser.parse_args(), []
    limits = {
        "G_multiply_adds_a_second": multiply_add_rate(args.device) / 1e9,
        "GB_a_second": bandwidth(args.device) / 1e9,
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, make in chosen(features(Path(folder), args), args.only).items():
            for size in args.sizes:
                found = hold(name, make(Draw(args.seed, name, size)), args.device, budget=1)
                rows += [{"case": name, "size": size} | row for row in found]
    for row in rows:
        if row["via"] in ("script", "shell"):  # the memory was another process's
            row["peak_MB"] = None
    rows.sort(key=lambda row: row["ratio"])
    show(rows, args, **limits)


if __name__ == "__main__":
    main()
