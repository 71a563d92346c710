"""Plots the table of docs/quantizing.md: the loss of each choice against its size and its time.

python benchmarks/plot_choices.py docs/quantizing.md docs/choices.svg
"""

import argparse
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from plot import save_svg

_HEADER = "| If you want |"
# Okabe and Ito's colours.
_COLOURS = ["#0072B2", "#56B4E9", "#D55E00", "#E69F00", "#CC79A7", "#009E73", "#000000"]
_MARKERS = "osD^vPX"


class Choice(NamedTuple):
    options: str
    bits: float
    time: float
    kl: float


def read_choices(page: str) -> list[Choice]:
    _header, _rule, *rows = page[page.index(_HEADER) :].partition("\n\n")[0].splitlines()
    cells = ([cell.strip(" `") for cell in row.split("|")[2:-1]] for row in rows)
    return [Choice(use, *(float(x.removesuffix("x")) for x in figures)) for use, *figures in cells]


def draw(choices: list[Choice]) -> Figure:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for index, choice in enumerate(choices):
        for panel, x in zip(panels, (choice.bits, choice.time), strict=True):
            panel.plot(x, choice.kl, _MARKERS[index], color=_COLOURS[index], label=choice.options)
    for panel, label in zip(panels, ("Bits for a weight", "Time, over w4afp8's"), strict=True):
        panel.set_xlabel(label)
        panel.grid(color="#dddddd")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("KL divergence")
    panels[0].set_ylim(bottom=0)
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=3, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("page", type=Path, help="the Markdown file with the table")
    parser.add_argument("plot", type=Path, help="the SVG file to write")
    options = parser.parse_args()
    save_svg(draw(read_choices(options.page.read_text())), options.plot)


if __name__ == "__main__":
    main()
