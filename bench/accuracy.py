"""Score auto against the best of scikit-learn's pipelines, chosen in hindsight for each bank and
shot, with all of a bank's classes at once. Of a bank with a split, FILE:test takes that part.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler, normalize

import fastproto as fp
from fastproto.results.report import Report

Split = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # training rows and labels, then test


def rivals(shots: int) -> dict[str, Any]:
    heads = {
        "centroids": NearestCentroid(),
        "1-NN": KNeighborsClassifier(1),
        "C=1": LogisticRegression(C=1, max_iter=300),
        "C=30": LogisticRegression(C=30, max_iter=300),
    }
    if shots > 2:  # with fewer its shrinkage is undefined, and it scores at chance
        heads["LDA"] = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
    prepared = {
        name: make_pipeline(Normalizer(), StandardScaler(with_std=False), Normalizer(), head)
        for name, head in heads.items()
    }
    plain = {"raw": NearestCentroid(), "l2": make_pipeline(Normalizer(), NearestCentroid())}
    return prepared | {f"{name} centroids": model for name, model in plain.items()}


def draws(bank: fp.FeatureBank, shots: int, most: int) -> Iterator[Split]:
    """Yield up to `most` random splits; fewer of large ones, which vary less."""
    rows, labels = bank.features.float().numpy(), bank.labels
    members = [np.flatnonzero(labels == label) for label in bank.classes]
    queries = max(20, 1500 // len(members))
    for seed in range(min(most, max(1, 2000 // (shots * len(members))))):
        random = np.random.default_rng([shots, seed])
        parts = [np.split(random.permutation(x)[: shots + queries], [shots]) for x in members]
        known, new = map(np.concatenate, zip(*parts, strict=True))
        yield rows[known], labels[known], rows[new], labels[new]


def against_rivals(bank: fp.FeatureBank, shots: int, args: Any) -> dict[str, Any]:
    models, ours, theirs = rivals(shots), [], []
    for rows, labels, tests, truth in draws(bank, shots, args.draws):
        model = fp.FewShotClassifier().fit(rows, labels, class_embeddings=False)
        ours.append([model.score(tests, truth), model.predict_proba(tests).max(1).mean()])
        theirs.append([x.fit(rows, labels).score(tests, truth) for x in models.values()])
    (accuracy, confidence), scores = 100 * np.mean(ours, 0), 100 * np.mean(theirs, 0)
    return {
        "auto": accuracy, "confidence": confidence, "best rival": [*models][scores.argmax()],
        "its accuracy": scores.max(), "gain": accuracy - scores.max(),
    }  # fmt: skip


def with_names(bank: fp.FeatureBank, shots: int, args: Any) -> dict[str, Any]:
    names, found = bank.class_embeddings, []
    directions = normalize([names[label].numpy() for label in bank.classes.tolist()])
    given = {label: names[label] for label in bank.classes.tolist()}
    for rows, labels, tests, truth in draws(bank, shots, args.draws):
        models = [fp.FewShotClassifier().partial_fit(rows, labels, None, x) for x in (False, given)]
        alone = np.mean(bank.classes[(tests @ directions.T).argmax(1)] == truth)
        found.append([alone, *(model.score(tests, truth) for model in models)])
    return dict(zip(("names alone", "rows alone", "both"), 100 * np.mean(found, 0), strict=True))


def with_strangers(bank: fp.FeatureBank, shots: int, args: Any) -> dict[str, Any]:
    others, found = fp.load(args.out_of_scope).features, []
    for rows, labels, tests, _ in draws(bank, shots, args.draws):
        model = fp.FewShotClassifier(reject=0.05).fit(rows, labels, class_embeddings=False)
        known, unknown = model.novelty(tests), model.novelty(others)
        limits = model.threshold_, np.quantile(known, 0.95)
        found.append([np.mean(known > limits[0]), *(np.mean(unknown <= x) for x in limits)])
    names = "in scope rejected", "out of scope admitted", "admitted if 95% are kept"
    return dict(zip(names, 100 * np.mean(found, 0), strict=True))


def with_suggestions(bank: fp.FeatureBank, count: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    pool, new = np.split(random.permutation(len(bank)), [len(bank) * 4 // 5])
    rows, labels = bank.features.float().numpy(), bank.labels

    def fitted(*picked: np.ndarray) -> fp.FewShotClassifier:
        known = pool[np.concatenate(picked)]
        return fp.FewShotClassifier().fit(rows[known], labels[known])

    first, by_chance = fp.suggest(rows[pool], count), random.choice(len(pool), count, replace=False)
    models = {"random": fitted(by_chance), "suggested": fitted(first)}
    models["then as many random"] = fitted(first, by_chance)
    models["then as many suggested"] = fitted(first, fp.suggest(rows[pool], count, fitted(first)))
    return {name: 100 * x.score(rows[new], labels[new]) for name, x in models.items()}


def print_table(title: str, rows: list[dict[str, Any]], notes: list[str]) -> None:
    cells = [
        [f"{x:.1f}" if isinstance(x, np.floating | float) else str(x) for x in row.values()]
        for row in rows
    ]
    print(Report([title], list(rows[0]), cells, notes).text(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "banks", nargs="*", metavar="FILE", help="by default, scikit-learn's digits"
    )
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 5, 10, 30, 100])
    parser.add_argument("--draws", type=int, default=4, help="at most, for each bank and shot")
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--names", action="store_true", help="score the banks' class embeddings")
    task.add_argument("--out-of-scope", metavar="FILE", help="score reject=0.05 on these rows")
    task.add_argument("--suggest", type=int, metavar="N", help="score so many suggested labels")
    args, banks = parser.parse_args(), {}
    warnings.simplefilter("ignore")  # of classes with one row
    for given in args.banks or ["digits"]:
        path, _, split = given.partition(":")
        bank = fp.FeatureBank(*load_digits(return_X_y=True)) if path == "digits" else fp.load(path)
        banks[Path(given).name] = bank.select(split or "all")
    if args.suggest:
        rows = [{"bank": name} | with_suggestions(x, args.suggest) for name, x in banks.items()]
        return print_table(f"Accuracy (%) from {args.suggest} labels", rows, [])
    score = with_names if args.names else with_strangers if args.out_of_scope else against_rivals
    rows = [
        {"bank": name, "ways": len(bank.classes), "shots": shots} | score(bank, shots, args)
        for name, bank in banks.items()
        for shots in args.shots
        if shots + 10 <= bank.counts.min()
    ]
    notes = []
    for name, is_many in (("up to 30", False), ("over 30", True)):
        if gains := [x["gain"] for x in rows if "gain" in x and (x["shots"] > 30) == is_many]:
            notes.append(
                f"Gain at {name} shots: mean {np.mean(gains):+.2f}, least {min(gains):+.2f}"
            )
    return print_table("Percent, on rows that were not trained on", rows, notes)


if __name__ == "__main__":
    main()
