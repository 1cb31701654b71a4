"""Draw the README's chart from the --json output of the benchmarks, a group of bars for each."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="+", metavar="TITLE=FILE")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    pairs = (group.rsplit("=", 1) for group in args.groups)
    runs = {title: json.loads(Path(file).read_text()) for title, file in pairs}
    counts = [len(run["cases"]) for run in runs.values()]
    figure, panels = pyplot.subplots(
        len(runs), sharex=True, squeeze=False, height_ratios=counts, layout="constrained",
        figsize=(7.5, 0.6 + 0.22 * sum(counts) + 0.35 * len(runs)),
    )  # fmt: skip
    for number, (title, run) in enumerate(runs.items()):
        axes, rows = panels[number, 0], run["cases"]
        ratios = [row.get("ratio") or row["vs_batched"] for row in rows]
        bars = axes.barh([row["case"] for row in rows], ratios, color=f"C{number}")
        axes.bar_label(bars, fmt="{:.1f}×", padding=3, fontsize="small")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        axes.invert_yaxis()
        axes.margins(x=0.1)
    label = "times faster, on {threads} threads of {device} ({kernels})"
    axes.set_xlabel(label.format(**run["hardware"]))
    figure.savefig(args.out, dpi=130)


if __name__ == "__main__":
    main()
