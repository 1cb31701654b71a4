"""Several methods, and several models, on the same episodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeVar, Unpack

from fastproto.data.arrays import Labels
from fastproto.data.inputs import Features, names_column
from fastproto.episodes.options import check_names, lists_options
from fastproto.evaluation.experiment import Experiment, Options, with_defaults, with_values
from fastproto.io.layouts import Path
from fastproto.methods.method import Method, MethodLike, make_method
from fastproto.results.comparison import Comparison, ModelComparison
from fastproto.results.result import Result
from fastproto.utils.progress import progress_if_slow

HEADS = ("auto", "l2+logistic(C=30)")
WITH_BASE = ("none", "l2", "center", "center+l2", "pca", "est", "est+l2", "lda", "lda+l2", *HEADS)
WITHOUT_BASE = ("none", "l2", "episode-est+l2", "episode-lda+l2", *HEADS)
FOR_MODELS = ("none", "l2", "auto")
DIRICHLET = 2  # of Veilleux et al.

Table = TypeVar("Table", bound=Comparison)


@lists_options(Options)
def compare(
    features: Features,
    labels: Labels | Path | None = None,
    *,
    methods: Iterable[MethodLike] | None = None,
    select_on: Literal["val"] | None = None,
    by_class: bool = False,
    **options: Unpack[Options],
) -> Comparison:
    """Evaluate several methods on the same episodes, and mark the winners by a paired interval.

    The other arguments are `evaluate`'s, but `interval` is "fresh" by default. If a method is
    transductive and the queries are balanced, all are also run under `dirichlet=2`.

    Args:
        methods: names such as "est+l2" or "l2+logistic", transforms, heads, or sequences of those.
            The default is `auto`, a logistic head, and the transforms: those fitted on the base if
            there is one, and else those fitted on each episode.
        select_on: "val" chooses the best on the validation classes, and reports the test classes.

    Returns:
        A mapping from each method's name to its result, with the winners as `best`.

    Raises:
        ValueError: as `evaluate` does, and for an unknown method, before any episode is scored.

    Example:
        >>> table = fp.compare(features, labels, methods=["none", "l2", "auto"], shots=[1, 5])
        >>> table.best[5], table["auto"] - table["none"], table.to_latex()
    """
    check_names(compare, options)
    with progress_if_slow():
        given = with_defaults(options, interval="fresh")
        experiment = Experiment(features, labels, given, by_class)
        usual = WITH_BASE if experiment.base.exists else WITHOUT_BASE
        named = _by_name(usual if methods is None else methods)
        return _tabulate(experiment, lambda each: Comparison(_run(each, named)), select_on)


@lists_options(Options)
def compare_models(
    features: Mapping[str, Features],
    labels: Labels | Path | None = None,
    *,
    methods: Iterable[MethodLike] | None = None,
    select_on: Literal["val"] | None = None,
    by_class: bool = False,
    **options: Unpack[Options],
) -> ModelComparison:
    """Evaluate several models' features of the same rows, by several methods, on the same episodes.

    Classes are matched by label. Rows are matched by their ids if the banks have them, and else by
    their order in each class. Row numbers, `groups` and the split are the first bank's. The other
    arguments are `compare`'s; `base`, `query_pool` and `class_embeddings` are {model: its own}.

    Args:
        features: {model: features}, each in any form that `evaluate` takes.
        labels: for all of them, if they have none of their own.
        methods: the default is "none", "l2" and "auto".

    Returns:
        A comparison of every pair of a model and a method.

    Raises:
        ValueError: as `compare` does, and if a model's rows cannot be matched with the first's.

    Example:
        >>> table = fp.compare_models({"small": a, "large": b}, labels, shots=5)
        >>> table["large", "l2"] - table["small", "l2"]
    """
    check_names(compare_models, options)
    if not isinstance(features, Mapping) or not all(isinstance(name, str) for name in features):
        raise TypeError("features must map each model's name to its features")
    if not features:
        raise ValueError("features is empty")
    named, (first, *others) = _by_name(FOR_MODELS if methods is None else methods), features
    own = _options_by_model(list(features), options)
    # Groups that are given row by row follow the first bank's numbering.
    groups = options.get("groups") if names_column(options.get("groups")) else None

    def run_models(experiment: Experiment) -> ModelComparison:
        experiments = {first: experiment}
        for model in others:
            with _naming(f"{model!r} cannot be paired with {first!r}"):
                given = own[model] | {"groups": groups}
                experiments[model] = experiment.with_features(features[model], labels, **given)
        results = {}
        for model in features:
            with _naming(model):
                results[model] = _run(experiments.pop(model), named)
        return ModelComparison(results)

    with progress_if_slow():
        given = with_values(with_defaults(options, interval="fresh"), **own[first])
        return _tabulate(
            Experiment(features[first], labels, given, by_class), run_models, select_on
        )


def _by_name(methods: Any) -> dict[str, Method]:
    is_one = isinstance(methods, str) or not isinstance(methods, Iterable)
    named: dict[str, Method] = {}
    for each in [methods] if is_one else methods:
        method = make_method(each)
        name = each if isinstance(each, str) else method.name
        named[f"{name} #{len(named) + 1}" if name in named else name] = method
    if not named:
        raise ValueError("methods is empty")
    return named


def _run(experiment: Experiment, methods: dict[str, Method]) -> dict[str, Result]:
    return dict(zip(methods, experiment.run(list(methods.values())), strict=True))


def _tabulate(
    experiment: Experiment, run: Callable[[Experiment], Table], select_on: str | None
) -> Table:
    """Run the experiment, and those on other episodes that its ranking needs."""
    validation = None
    if select_on is not None:
        if select_on != "val":
            raise ValueError(f"select_on must be 'val' or None, not {select_on!r}")
        if experiment.protocol.split in ("val", "all"):
            raise ValueError("select_on='val' must report on other classes; leave out split=")
        with _naming("select_on='val'"):
            on_val = experiment.with_protocol(split="val")
        validation = run(on_val)
    table = run(experiment)
    table.validation = validation
    if experiment.protocol.dirichlet is None and any(r.transductive for r in table.values()):
        try:
            unbalanced = _unbalanced(experiment)
        except ValueError as error:
            table.remarks.append(
                "Transductive methods can fall far behind on unbalanced queries, which could not "
                f"be drawn here: {error}."
            )
        else:
            table.unbalanced = run(unbalanced)
    return table


def _unbalanced(experiment: Experiment) -> Experiment:
    try:
        return experiment.with_protocol(dirichlet=DIRICHLET)
    except ValueError:  # a class may get many times its share, and not have rows for that
        return experiment.with_protocol(dirichlet=DIRICHLET, queries=None)


def _options_by_model(models: list[str], options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each model's own values of the options that hold features."""
    own: dict[str, dict[str, Any]] = {model: {} for model in models}
    for name in ("base", "query_pool", "class_embeddings"):
        if (given := options.get(name)) is None or isinstance(given, bool):
            continue
        if not isinstance(given, Mapping) or set(given) != set(models):
            raise ValueError(
                f"each model has its own features, so {name} must map each of {models}"
            )
        for model in models:
            own[model][name] = given[model]
    return own


@contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error
