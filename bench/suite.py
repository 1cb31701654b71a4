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
import episodes
import heads
import loading
import loss
import numpy as np
import protocols
import training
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
        return protocols.contest(
            kind, draw.whole_pool() if kind == "whole-pool" else draw.sweep(), args
        )

    def head(name: str, draw: Draw) -> Contest:
        return heads.contest(name, draw.one_shot_count(600), args)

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

    def images(call: str, draw: Draw) -> Contest:
        side, channels = draw(22, 32, 64), (1, 3, 3)[draw.place]
        episode = {"ways": draw(3, 12, 20), "shots": draw(1, 3, 5), "queries": draw(2, 5, 10)}
        prepare = {
            "protonet": functools.partial(training.training, side, channels, 2, **episode),
            "baseline": functools.partial(training.training, side, channels, 4, method="baseline"),
            "extract": functools.partial(training.extraction, side, channels, draw(100, 500, 1000)),
        }
        held = training.contest(prepare[call], args.device)
        return held._replace(shape=f"{held.shape} of {side}x{side}x{channels}")

    families = [
        ("", lambda _, draw: episodes.contest(draw.sweep(), args), ["evaluate"]),
        ("", protocol, protocols.PROTOCOLS),
        ("head-", head, heads.loops(args.device)),
        ("", lambda _, draw: workflows.comparing(draw.sweep(3000), args), ["compare"]),
        (
            "",
            lambda _, draw: workflows.diagnosing(draw.sweep()._replace(ways=2), args),
            ["diagnose"],
        ),
        ("", step, ["loss", "logits", "prototypes", *loss.PEERS]),
        ("", lambda _, draw: workflows.sampling(draw.one_shot_count(500), args), ["sampler"]),
        ("fit-", fit, ["class_stats", "est", "lda", "pca"]),
        ("apply-", apply, ["l2", "center", "pca"]),
        ("classifier-", classify, classifier.CALLS),
        ("load-", load, loading.BARE),
        ("images-", images, ["protonet", "baseline", "extract"]),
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
