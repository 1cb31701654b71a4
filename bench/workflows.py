"""Time a default compare in calls of evaluate, on banks shaped like CIFAR-FS and CLINC150.

It also has suite.py's contests for compare, diagnose, the sampler, and programs from a cold start.
"""

import functools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Contest, argument_parser, by_interface, chosen, gaussian_classes, require, show
from episodes import Case, best_batched
from timing import Job, race
from torch.nn.functional import normalize
from transforms import plain_fit, plain_stats

import fastproto as fp
from fastproto.evaluation.comparison import HEADS, WITH_BASE, WITHOUT_BASE


def comparing(case: Case, args: Any) -> Contest:
    """The rival computes no intervals, and does not look for rows shared with the base."""
    both, _ = gaussian_classes(2 * case.sizes, case.dim)
    rows, base = both.to(args.device).chunk(2)

    def call(features: Any, others: Any) -> fp.Comparison:
        methods = ["none", "l2", "center+l2", "lda+l2"]
        return fp.compare(features, base=others, methods=methods, **case.protocol)

    def transformed() -> list[torch.Tensor]:
        directions = plain_fit("lda", base, case.sizes)[1][:, 1 - len(case.sizes) :]
        stages = rows, rows - base.mean(0), rows @ normalize(directions, dim=0).float()
        return [rows, *map(normalize, stages)]

    def rivals(table: fp.Comparison) -> dict[str, Job]:
        ((name, score),) = best_batched(table["none"], rows, args.compile).items()

        def plain() -> torch.Tensor:
            return torch.stack([score(rows=each) for each in transformed()])

        found = np.array([result.accuracy for result in table.values()])
        decisions = case.episodes * case.ways * case.queries
        require(np.allclose(plain() / decisions, found, atol=5e-3), "compare's accuracies")
        return {name: plain}

    given = (x.view(len(case.sizes), -1, case.dim) for x in (rows, base))
    return Contest(str(case), by_interface(call, *given), rivals, rest=0.1)


def comparing_by_default(case: Case, args: Any, has_base: bool) -> Contest:
    """A default `compare`, against what it saves: one `evaluate` for each of its methods."""
    both, _ = gaussian_classes(2 * case.sizes, case.dim)
    rows, base = (x.view(len(case.sizes), -1, case.dim) for x in both.to(args.device).chunk(2))
    methods = WITH_BASE if has_base else WITHOUT_BASE

    def call(features: Any, others: Any) -> fp.Comparison:
        given = others if has_base else None
        return fp.compare(features, base=given, methods=methods, **case.protocol)

    def rivals(table: fp.Comparison) -> dict[str, Job]:
        def separately() -> list[fp.Result]:
            options = {"base": base, "interval": "fresh", **case.protocol}
            return [fp.evaluate(rows, transform=method, **options) for method in methods]

        found, expected = ([r.accuracy for r in each] for each in (table.values(), separately()))
        require(np.allclose(found, expected, atol=1e-4), "compare's accuracies")
        return {"evaluate, a method at a time": separately}

    return Contest(str(case), by_interface(call, rows, base), rivals, rest=0.1)


def comparing_models(case: Case, args: Any) -> Contest:
    """Two models by two methods. The rival computes no intervals."""
    wide, labels = gaussian_classes(case.sizes, case.dim)
    models = [rows.contiguous().to(args.device) for rows in (wide, wide[:, ::2])]

    def call(a: Any, b: Any, labels: Any) -> fp.Comparison:
        return fp.compare_models({"a": a, "b": b}, labels, methods=["none", "l2"], **case.protocol)

    def rivals(table: fp.Comparison) -> dict[str, Job]:
        scorers = [
            best_batched(table[f"{name}: none"], rows, args.compile).popitem()
            for name, rows in zip("ab", models, strict=True)
        ]

        def plain() -> torch.Tensor:
            pairs = zip(scorers, models, strict=True)
            return torch.stack(
                [f(rows=x) for (_, f), rows in pairs for x in (rows, normalize(rows))]
            )

        found = np.array([result.accuracy for result in table.values()])
        decisions = case.episodes * case.ways * case.queries
        require(np.allclose(plain().cpu() / decisions, found, atol=5e-3), "the models' accuracies")
        return {scorers[0][0]: plain}

    return Contest(str(case), by_interface(call, *models, labels), rivals, rest=0.1)


def diagnosing(case: Case, args: Any) -> Contest:
    """The rival finds the accuracy, the variance ratio and the spectrum, but not the bounds."""
    rows, labels = gaussian_classes(case.sizes, case.dim)
    rows = rows.to(args.device)

    def rivals(found: fp.Diagnosis) -> dict[str, Job]:
        ((name, score),) = best_batched(found.result, rows, args.compile).items()

        def plain() -> tuple[torch.Tensor, ...]:
            between, within = plain_stats(rows, case.sizes)
            return (
                between.trace() / within.trace(),
                torch.linalg.eigvalsh(between + within),
                score(),
            )

        require(
            np.isclose(found.variance_ratio, plain()[0].item(), rtol=1e-4), "the variance ratio"
        )
        return {name: plain}

    call = functools.partial(fp.diagnose, **case.protocol)
    return Contest(str(case), by_interface(call, rows, labels), rivals, rest=0.1)


def sampling(case: Case, args: Any) -> Contest:
    labels, (shots,) = np.arange(len(case.sizes)).repeat(case.sizes), case.shots
    sampler, rng = fp.EpisodeSampler(labels, **case.protocol), np.random.default_rng(0)
    members = [np.flatnonzero(labels == label) for label in range(len(case.sizes))]

    def plain() -> list[list[int]]:
        return [
            np.concatenate(
                [rng.choice(members[c], shots + case.queries, False) for c in classes]
            ).tolist()
            for classes in (
                rng.choice(len(members), case.ways, False) for _ in range(case.episodes)
            )
        ]

    def rivals(batches: list[list[int]]) -> dict[str, Job]:
        require(
            all(
                len(set(batch)) == len(plain_batch)
                for batch, plain_batch in zip(batches, plain(), strict=True)
            ),
            "the batches",
        )
        return {"numpy": plain}

    return Contest(str(case), {"numpy": lambda: list(sampler)}, rivals)


_PLAIN_EVALUATE = """
import sys, numpy as np, torch
stored, episodes = np.load("bank.npz"), int(sys.argv[2])
rows = torch.from_numpy(stored["features"]).to(sys.argv[1])
classes = int(stored["labels"].max()) + 1
size, correct = len(rows) // classes, 0
shots = torch.arange(1, 11, device=rows.device)[:, None]
averaging = (torch.arange(10, device=rows.device) < shots) / shots
for count in map(len, torch.arange(episodes).split(2000 if rows.is_cuda else 20)):
    chosen = torch.rand(count, classes, device=rows.device).topk(5).indices
    picks = torch.rand(count, 5, size, device=rows.device).topk(25).indices
    picks += chosen[..., None] * size
    means = (averaging @ torch.embedding(rows, picks[..., :10])).flatten(1, 2)
    tested = torch.embedding(rows, picks[..., 10:].flatten(1))
    scores = means.square().sum(2)[:, None].baddbmm(tested, means.mT, alpha=-2)
    truth = torch.arange(5, device=rows.device)[:, None, None]
    correct += scores.view(count, 5, 15, 5, 10).argmin(3).eq(truth).sum((0, 1, 2))
print((correct / (episodes * 75)).tolist())
"""
_OUR_EVALUATE = """
import sys, fastproto as fp
print(fp.evaluate("bank.npz", device=sys.argv[1], episodes=int(sys.argv[2])).accuracy.tolist())
"""
_PLAIN_FIT = """
import pickle, numpy as np
from sklearn.neighbors import NearestCentroid
stored = np.load("bank.npz")
pickle.dump(NearestCentroid().fit(stored["features"], stored["labels"]), open("peer.pkl", "wb"))
"""
_PLAIN_PREDICT = """
import pickle, numpy as np
model, rows = pickle.load(open("peer.pkl", "rb")), np.load("bank.npz")["features"]
shares = model.predict_proba(rows)
for row, (label, share) in enumerate(zip(model.classes_[shares.argmax(1)], shares.max(1))):
    print(f"{row},{label},{share:.6f}")
"""


def starting_cold(command: str, folder: Path, case: Case, args: Any) -> Contest:
    """`command` is "evaluate", "fit" or "predict", or "import" to time a script beside torch's."""
    fp.FeatureBank(*gaussian_classes(case.sizes, case.dim)).save(folder / "bank.npz")
    device, episodes = str(args.device), str(case.episodes)

    def python(*arguments: str) -> Job:
        line = [sys.executable, *arguments]
        return functools.partial(subprocess.check_output, line, cwd=folder, text=True)

    def shell(line: str) -> Job:
        return python("-m", "fastproto", *line.split(), "--device", device)

    script, plain = (python("-c", x, device, episodes) for x in (_OUR_EVALUATE, _PLAIN_EVALUATE))
    fit, plain_fit = shell("fit bank.npz --out model.npz --overwrite"), python("-c", _PLAIN_FIT)
    plain_predict = python("-c", _PLAIN_PREDICT)
    ours, rival, job = {
        "import": ({"script": script}, "import torch", python("-c", "import torch")),
        "evaluate": (
            {"script": script, "shell": shell(f"evaluate bank.npz --episodes {episodes}")},
            "torch",
            plain,
        ),
        "fit": ({"shell": fit}, "scikit-learn", plain_fit),
        "predict": ({"shell": shell("predict model.npz bank.npz")}, "scikit-learn", plain_predict),
    }[command]
    if command == "predict":
        fit(), plain_fit()

    def rivals(printed: str) -> dict[str, Job]:
        if command == "evaluate":  # on other episodes
            noise = 0.6 / case.episodes**0.5
            require(np.allclose(json.loads(printed), json.loads(job()), atol=noise), "the accuracy")
        elif command == "predict":
            require(len(printed.splitlines()) == 1 + sum(case.sizes), "the predictions")
        return {rival: job}

    return Contest(str(case), ours, rivals)


def main() -> None:
    args, rows = argument_parser(__doc__).parse_args(), []
    cifar = gaussian_classes([600] * 20 + [100] * 64, 512)
    split = {c: "test" if c < 20 else "train" for c in range(84)}
    with_base = fp.FeatureBank(*cifar, split=split).to(args.device)
    clinc = fp.FeatureBank(*gaussian_classes([150] * 150, 384)).to(args.device)
    transforms = [method for method in WITH_BASE if method not in HEADS]
    cases = {
        "base-transforms": (with_base, lambda: str(fp.compare(with_base, methods=transforms))),
        "base-default": (with_base, lambda: str(fp.compare(with_base))),
        "no-base-default": (clinc, lambda: str(fp.compare(clinc))),
    }
    for name, (bank, job) in chosen(cases, args.only).items():
        for method, found in fp.compare(bank, episodes=50).items():
            alone = fp.evaluate(bank, transform=method, episodes=50)
            require(np.allclose(found.accuracy, alone.accuracy, atol=1e-3), f"{name}, {method}")
        times = race(
            {"compare": job, "evaluate": functools.partial(fp.evaluate, bank)}, args.device, 1
        )
        figures = {f"{call}_ms": 1e3 * time for call, time in times.items()}
        rows.append({"case": name, **figures, "evaluates": times["compare"] / times["evaluate"]})
    show(rows, args)


if __name__ == "__main__":
    main()
