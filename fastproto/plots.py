"""Figures, drawn from plain arrays. Only this module loads matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastproto.io.layouts import Path
from fastproto.io.limits import optional


class View(NamedTuple):
    """Features at one stage: their spectrum, and a sample of rows on its two widest axes."""

    eigenvalues: np.ndarray
    points: np.ndarray  # [n, 2]
    classes: np.ndarray  # [n], indexing `names`
    names: Sequence[str]


def _new_figure(panels: int, width: float) -> tuple[Any, Any]:
    pyplot = optional("matplotlib.pyplot", "plotting")
    figure, axes = pyplot.subplots(
        1, panels, figsize=(width, 4.2), layout="constrained", squeeze=False
    )
    for each in axes[0]:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes[0]


def _legend(axes: Any, handles: Sequence[Any], names: Sequence[str]) -> None:
    legend = axes.legend(handles, names, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    for text in legend.get_texts():
        text.set_parse_math(False)  # a label with $ signs stays text


def _finish(figure: Any, path: Path | None) -> Any:
    if path is not None:
        figure.savefig(path, dpi=150)
    return figure


def plot_curves(
    curves: Mapping[str, Any], title: str, quantity: str, path: Path | None, axes: Any
) -> Any:
    """Draw each curve's `accuracy` against its `shots`, in a band of its `ci95`."""
    if axes is None:
        _, (axes,) = _new_figure(1, 7.5)
    lines = []
    ranked = sorted(curves.items(), key=lambda item: -item[1].average)
    for place, (name, curve) in enumerate(ranked):
        order = np.argsort(curve.shots)
        shots, middle, half = (
            np.array(curve.shots)[order],
            100 * curve.accuracy[order],
            100 * curve.ci95[order],
        )
        (line,) = axes.plot(shots, middle, marker="osD^v<>"[place % 7], markersize=4, label=name)
        if len(shots) > 1:
            axes.fill_between(
                shots, middle - half, middle + half, color=line.get_color(), alpha=0.2, linewidth=0
            )
        else:
            axes.errorbar(shots, middle, half, color=line.get_color(), capsize=4)
        lines.append(line)
    if len(shots) <= 12:
        axes.set_xticks(shots)
    axes.set(xlabel="shots (labelled rows a class)", ylabel=f"{quantity}, with 95% interval")
    axes.set_title(title, fontsize="medium", loc="left")
    axes.grid(alpha=0.3)
    if len(curves) > 1:
        _legend(axes, lines, [name for name, _ in ranked])
    return _finish(axes.figure, path)


def plot_views(views: Mapping[str, View], path: Path | None) -> Any:
    """Draw the spectra together, and then each stage's classes."""
    figure, (spectra, *panels) = _new_figure(1 + len(views), 5.5 + 4 * len(views))
    for (stage, view), axes in zip(views.items(), panels, strict=True):
        shares = view.eigenvalues / (view.eigenvalues.sum() or 1)
        shown = shares[shares > 1e-7]
        spectra.plot(
            np.arange(1, len(shown) + 1), 100 * shown, marker=".", markersize=3, label=stage
        )
        dots = [
            axes.scatter(*view.points[view.classes == c].T, s=9, alpha=0.7, linewidths=0)
            for c in range(len(view.names))
        ]
        axes.set(
            title=f"classes, {stage}",
            xlabel="first principal axis",
            ylabel="second principal axis",
            xticks=[],
            yticks=[],
        )
    _legend(panels[-1], dots, view.names)
    spectra.set(
        title="spectrum of the covariance",
        xlabel="rank",
        ylabel="share of the variance (%)",
        xscale="log",
        yscale="log",
    )
    spectra.legend(frameon=False)
    return _finish(figure, path)
