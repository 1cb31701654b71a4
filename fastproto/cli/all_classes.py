"""The figures with all of a bank's classes at once, with which the bare commands lead.

Someone who brings a file of their own wants to tell all its classes apart, and 5-way accuracy
flatters that. A bank with a class split is a benchmark, whose protocol is 5-way.
"""

from typing import Any

from fastproto.data.bank import FeatureBank
from fastproto.episodes.request import EPISODES
from fastproto.methods.method import make_method
from fastproto.results.comparison import Comparison
from fastproto.results.report import Report, Tabular, percent
from fastproto.results.result import Result

_SHOTS = (1, 2, 5, 10)  # for where the whole curve would take long
_MOST_QUERIES = 5000  # an episode
_FEWEST_EPISODES = 4


def options_for_all_classes(
    bank: FeatureBank, options: dict[str, Any], usual: Result | Comparison
) -> dict[str, Any] | None:
    """Return the call's options for all the classes, if it should lead with them."""
    protocol = usual.protocol
    classes, ways, count = protocol.classes, protocol.source.ways, protocol.source.count
    if bank.split or classes == ways or options.keys() & {"ways", "protocol", "outliers"}:
        return None
    # What an episode costs, and what it tells, grow as the square of its ways. Heads cost more.
    is_cheap = isinstance(usual, Result) and make_method(usual.method).is_fused and classes <= 500
    episodes = int(max(count, EPISODES) * (ways / classes) ** 2 * (3 if is_cheap else 1 / 3))
    changes: dict[str, Any] = {
        "ways": "all",
        "episodes": min(count, max(_FEWEST_EPISODES, episodes)),
    }
    shots = [k for k in usual.shots if k in _SHOTS or k == usual.shots[-1]]
    changes["shots"] = usual.shots if is_cheap or "shots" in options else shots
    if "queries" not in options and classes * protocol.to_dict()["queries"] > _MOST_QUERIES:
        changes["queries"] = max(1, _MOST_QUERIES // classes)
    return options | changes


def side_by_side(whole: Result, usual: Result) -> list[Report]:
    """Return the reports of `whole`, with a column for `usual` in the first."""
    table, *others = whole._reports()
    names = usual.protocol.shot_names() + ["average"] * (usual.shots == whole.shots)
    figures = dict(zip(names, (percent(*x) for x in usual.columns.T), strict=False))
    table = table._replace(
        header=[*table.header, f"{usual.ways}-way (%)"],
        rows=[[*row, figures.get(row[0], "")] for row in table.rows],
        notes=[*table.notes, f"{usual.ways}-way, as in papers: {usual.protocol.describe()}."],
    )
    return [table, *others]


def joined_records(whole: Tabular, usual: Tabular) -> list[dict[str, Any]]:
    """Return the records of `usual`, with the figures of `whole` at the shots that it has."""

    def key(record: dict[str, Any]) -> tuple[Any, ...]:
        return record.get("model"), record["method"], record["shots"]

    found = {key(record): record for record in whole._records()}
    fields = {"accuracy", "ci95", "fresh_ci95", "best"}
    return [
        row | {f"all_classes_{k}": found.get(key(row), {}).get(k) for k in row if k in fields}
        for row in usual._records()
    ]
