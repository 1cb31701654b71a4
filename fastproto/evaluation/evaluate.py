"""The accuracy-by-shot curve of a bank of features."""

from __future__ import annotations

from typing import Unpack

from fastproto.data.arrays import Labels
from fastproto.data.inputs import Features
from fastproto.episodes.options import check_names, lists_options
from fastproto.evaluation.experiment import Experiment, Options
from fastproto.io.layouts import Path
from fastproto.methods.method import HeadLike, MethodLike, make_method
from fastproto.results.result import Result
from fastproto.utils.progress import progress_if_slow


@lists_options(Options)
def evaluate(
    features: Features,
    labels: Labels | Path | None = None,
    *,
    transform: MethodLike = None,
    head: HeadLike = "prototype",
    by_class: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Measure a classifier's accuracy at each number of labelled rows a class.

    Episodes are 5-way by default. Defaults are lowered to what the bank allows, and a value that
    you give is met or refused.

    Args:
        features: [classes, rows, D]; [n, D] with `labels`; {label: rows}; a FeatureBank; a table;
            or a path.
        labels: [n] integers or strings, in any order.
        transform: a fitted transform, one to fit on `base`, or a method's name such as "est+l2".
        head: a name such as "ridge", one of `fp.heads`, or a function (support, labels, query,
            ways) that returns logits.
        by_class: adds accuracy by class and the confusion matrix, as the result's `by_class`.

    Returns:
        The accuracy and its interval at each shot. It prints as a table.

    Raises:
        ValueError: if the bank cannot give the episodes asked for, or if queries would have been
            seen before: by a fitted transform, in the base, or as copies among the supports.
        TypeError: for an unknown option, or an argument of the wrong type.

    Example:
        >>> result = fp.evaluate(features, labels, shots=[1, 5], transform="l2")
        >>> result.at(5).accuracy
    """
    check_names(evaluate, options)
    method = make_method(transform, head)
    with progress_if_slow():
        return Experiment(features, labels, options, by_class).run([method])[0]
