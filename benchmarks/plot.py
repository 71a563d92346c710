"""Plots the results of peers.py: share of the floor against tokens, with a panel for each model.

python benchmarks/plot.py RESULTS.json PLOT.svg
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from peer_report import HUMMING, MOEQ, PYTORCH, TARGETS, comparisons, contenders

# Okabe and Ito's colours, and a marker each, so that colour is not needed to tell them apart.
_STYLES = {
    MOEQ: ("#0072B2", "o"),
    HUMMING: ("#D55E00", "s"),
    "Humming May 2026*": ("#E69F00", "D"),
    "FastDeploy*": ("#009E73", "^"),
    "DeepGEMM*": ("#009E73", "^"),
    PYTORCH: ("#777777", "v"),
}


def _label(name: str) -> str:
    if name in (MOEQ, PYTORCH):
        return f"{name}, whole layer"
    return f"{name.removesuffix('*')}, two GEMMs{' (recorded, H200)' if '*' in name else ''}"


def draw(results: dict[str, Any], scheme: str) -> Figure:
    cells = sorted(comparisons(results, scheme), key=lambda cell: cell.tokens)
    if not contenders(cells):
        raise ValueError(f"found no times of {scheme} in the results")
    models = list(dict.fromkeys(c["model"] for c in results["cells"] if c["scheme"] == scheme))
    figure = Figure(figsize=(max(3.4 * len(models), 9), 4), layout="constrained")
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    highest = max(cell.floor / time for cell in cells for time in cell.times.values())
    for panel, model in zip(panels, models, strict=True):
        own = [cell for cell in cells if cell.model == model]
        tokens = [cell.tokens for cell in own]
        for name in contenders(cells):
            colour, marker = _STYLES[name]
            panel.plot(
                tokens,
                # A cell that failed is a gap in the line.
                [cell.floor / cell.times.get(name, math.nan) for cell in own],
                label=_label(name),
                color=colour,
                marker=marker,
                markersize=5,
                linestyle="--" if "*" in name else "-",
                linewidth=2.4 if name == MOEQ else 1.3,
                zorder=3 if name == MOEQ else 2,
            )
        panel.set(title=model, xlabel="Tokens", xscale="log", ylim=(0, 1.04 * max(highest, 1)))
        panel.set_xticks(tokens, map(str, tokens))
        panel.minorticks_off()
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(axis="y", color="#dddddd")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(f"{scheme} floor over time")
    figure.suptitle(f"Share of the floor's speed on one {results['machine']}")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    return figure


def save_svg(figure: Figure, path: Path) -> None:
    """The same figure gives the same small file."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "moeq"}):
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("results", type=Path, help="the JSON file of peers.py")
    parser.add_argument("plot", type=Path, help="the SVG file to write")
    parser.add_argument("--scheme", choices=TARGETS, default="w4afp8")
    options = parser.parse_args()
    try:
        save_svg(draw(json.loads(options.results.read_text()), options.scheme), options.plot)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
