"""Figures, drawn from plain arrays. Only this module loads matplotlib."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastproto.io.atomic import atomic_write
from fastproto.io.layouts import Path
from fastproto.io.limits import optional


class View(NamedTuple):
    """Features at one stage: their spectrum, and a sample of rows on its two widest axes."""

    eigenvalues: np.ndarray
    points: np.ndarray  # [n, 2]
    classes: np.ndarray  # [n], indexing `names`
    names: Sequence[str]


def _new_figure(panels: int, width: float, height: float = 4.2) -> tuple[Any, Any]:
    pyplot = optional("matplotlib.pyplot", "plotting")
    figure, axes = pyplot.subplots(
        1, panels, figsize=(width, height), layout="constrained", squeeze=False
    )
    for each in axes[0]:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes[0]


def _legend(axes: Any, handles: Sequence[Any], names: Sequence[str]) -> None:
    legend = axes.legend(handles, names, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    for text in legend.get_texts():
        text.set_parse_math(False)  # a label with $ signs stays text


def picture_format(path: Path) -> str:
    """Return the format that the path's suffix names; PNG if it has none."""
    canvas = optional("matplotlib.backend_bases", "plotting").FigureCanvasBase
    kind = os.path.splitext(path)[1][1:].lower() or "png"
    if kind not in canvas.get_supported_filetypes():
        raise ValueError(f"a plot's file must end in .png, .svg or .pdf, unlike {path}")
    return kind


def _finish(figure: Any, path: Path | None) -> Any:
    if path is not None:
        kind = picture_format(path)
        with atomic_write(path) as file:
            figure.savefig(file, format=kind, dpi=150)
    return figure


def plot_curves(curves: Mapping[str, Any], quantity: str, path: Path | None, axes: Any) -> Any:
    """Draw each curve's accuracy by shot, in its interval's band. They share a protocol."""
    if axes is None:
        _, (axes,) = _new_figure(1, 7.5)
    lines = []
    ranked = sorted(curves.items(), key=lambda item: -item[1].average)
    for place, (name, curve) in enumerate(ranked):
        order = np.argsort(curve.protocol.slots)
        shots, (middle, half) = np.sort(curve.protocol.slots), 100 * curve.columns[:, order]
        if "all" in curve.shots and len(shots) > 1:  # drawn to scale, it would squeeze the others
            shots[-1] = shots[-2] + 1 + shots[-2] // 4
        (line,) = axes.plot(shots, middle, marker="osD^v<>"[place % 7], markersize=4, label=name)
        if len(shots) > 1:
            axes.fill_between(
                shots, middle - half, middle + half, color=line.get_color(), alpha=0.2, linewidth=0
            )
        else:
            axes.errorbar(shots, middle, half, color=line.get_color(), capsize=4)
        lines.append(line)
    if len(shots) <= 12 or "all" in curve.shots:
        axes.set_xticks(shots, np.array(curve.protocol.shot_names())[order])
    axes.set(xlabel="shots (labelled rows a class)", ylabel=quantity)
    title = f"{textwrap.fill(curve.protocol.describe(), 80)}\nbands: {curve.interval_name}"
    axes.set_title(title, fontsize="medium", loc="left")
    axes.grid(alpha=0.3)
    marked = [getattr(curve, "transductive", False) for _, curve in ranked]
    names = [
        name + " (transductive)" * mark for (name, _), mark in zip(ranked, marked, strict=True)
    ]
    if len(curves) > 1 or any(marked):
        _legend(axes, lines, names)
    return _finish(axes.figure, path)


def plot_confusion(
    counts: np.ndarray, names: Sequence[str], title: str, path: Path | None, axes: Any
) -> Any:
    """Draw each row of `counts` as shares, on a square-root scale that shows rare mistakes."""
    count = len(names)
    if axes is None:
        side = float(np.clip(3 + count / 6, 5.5, 14))
        _, (axes,) = _new_figure(1, side + 1, side)
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    scale = optional("matplotlib.colors", "plotting").PowerNorm(0.5, 0, 100)
    image = axes.imshow(shares, cmap="Blues", norm=scale)
    axes.figure.colorbar(image, ax=axes, shrink=0.7, label="share of the true class's queries (%)")
    ticks = range(0, count, -(-count // 80))
    labels = [names[c] if len(names[c]) <= 24 else f"{names[c][:23]}…" for c in ticks]
    style = {"parse_math": False, "fontsize": "small" if count <= 30 else "x-small"}
    axes.set_xticks(ticks, labels, rotation=90 * (max(map(len, labels)) > 2), **style)
    axes.set_yticks(ticks, labels, **style)
    for row, column in np.argwhere(shares >= 0.5) if count <= 20 else ():
        colour = "white" if shares[row, column] > 35 else "black"
        text = f"{shares[row, column]:.0f}"
        axes.text(column, row, text, color=colour, ha="center", va="center", fontsize="x-small")
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.set_title(textwrap.fill(title, 64), fontsize="medium", loc="left")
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
