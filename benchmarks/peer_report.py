"""Holds the results of peers.py against the recorded peers and the targets.

python benchmarks/peer_report.py RESULTS.json
"""

import argparse
import csv
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import geometric_mean
from typing import Any

MOEQ, HUMMING, PYTORCH = "moeq", "Humming", "PyTorch bf16"

# Of moeq's whole layer over the best peer's GEMMs: the least geometric mean, and the least cell.
TARGETS = {
    "w4afp8": {"target": (1.3, 0.85), "goal": (1.42, 1.0)},
    "w4a16": {"target": (1.15, 0.0), "goal": (1.3, 0.0)},
    "w8a8": {"target": (1.1, 0.0), "goal": (1.2, 0.0)},
    "fp8-block": {"target": (1.03, 0.0), "goal": (1.12, 0.0)},
}


@cache
def _recorded_rows() -> dict[tuple[str, int], dict[str, str]]:
    lines = Path(__file__).with_name("recorded_h200.csv").read_text().splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return {(row.pop("model"), int(row.pop("tokens"))): row for row in rows}


def recorded_times(scheme: str, model: str, tokens: int) -> dict[str, float]:
    row = _recorded_rows().get((model, tokens), {})
    return {
        f"{column.partition('/')[2]}*": float(text)
        for column, text in row.items()
        if text and column.startswith(f"{scheme}/")
    }


@dataclass(frozen=True)
class Comparison:
    """One cell. A star marks the name of a peer whose time is recorded, and not of this run."""

    model: str
    tokens: int
    floor: float
    times: dict[str, float]

    @property
    def best_peer(self) -> float | None:
        peers = (time for name, time in self.times.items() if name not in (MOEQ, PYTORCH))
        return min(peers, default=None)

    @property
    def ratio(self) -> float | None:
        return self.best_peer / self.times[MOEQ] if self.best_peer and MOEQ in self.times else None


def _is_like_the_records(results: dict[str, Any]) -> bool:
    """The records and the targets are those of an H200, with Hopper's own instructions."""
    return "H200" in results["machine"] and not results.get("ceilings", {}).get("is_bare")


def comparisons(results: dict[str, Any], scheme: str) -> list[Comparison]:
    found = []
    for cell in results["cells"]:
        if cell["scheme"] != scheme:
            continue
        times: dict[str, float] = {}
        for run in cell["runs"]:
            if "microseconds" in run:
                name, time = run["contender"], run["microseconds"]
                times[name] = min(time, times.get(name, time))
        if _is_like_the_records(results):
            times |= recorded_times(scheme, cell["model"], cell["tokens"])
        found.append(Comparison(cell["model"], cell["tokens"], cell["floor_microseconds"], times))
    return found


def contenders(cells: list[Comparison]) -> list[str]:
    names = dict.fromkeys(name for cell in cells for name in cell.times)
    return sorted(names, key=lambda name: (name != MOEQ, name == PYTORCH, name.endswith("*")))


def _table(cells: list[Comparison]) -> list[str]:
    names = contenders(cells)
    rows = [["Model", "Tokens", "Floor", *names, "Best peer over moeq"]]
    for cell in cells:
        times = [f"{cell.times[name]:.1f}" if name in cell.times else "-" for name in names]
        ratio = f"{cell.ratio:.2f}x" if cell.ratio else "-"
        rows.append([cell.model, str(cell.tokens), f"{cell.floor:.1f}", *times, ratio])
    shares, ratios = [], []
    for name in names:
        timed = [cell for cell in cells if name in cell.times]
        shares.append(f"{geometric_mean(c.floor / c.times[name] for c in timed):.0%}")
        paired = [c.times[name] / c.times[MOEQ] for c in timed if MOEQ in c.times]
        ratios.append(f"{geometric_mean(paired):.2f}x" if paired else "-")
    rows += [["Of floor, mean", "", "", *shares, ""], ["Over moeq, mean", "", "", *ratios, ""]]

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return [
        f"| {' | '.join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])} |"
        for first, *others in rows
    ]


def _verdict(scheme: str, cells: list[Comparison], has_targets: bool) -> list[str]:
    ratios = [cell.ratio for cell in cells if cell.ratio]
    if not ratios:
        return []
    mean, least = geometric_mean(ratios), min(ratios)
    lines = [f"{mean:.2f}x the best peer over {len(ratios)} cells, and at least {least:.2f}x."]
    if scheme not in TARGETS or not has_targets:
        return lines
    if {(cell.model, cell.tokens) for cell in cells if cell.ratio} != set(_recorded_rows()):
        return [*lines, f"No verdict: the targets are for the {len(_recorded_rows())} cells."]
    for name, (least_mean, least_cell) in TARGETS[scheme].items():
        condition = f", no cell below {least_cell:.2f}x" if least_cell else ""
        is_met = mean >= least_mean and least >= least_cell
        lines.append(
            f"The {name} of {least_mean:.2f}x{condition}: {'met' if is_met else 'missed'}."
        )
    return lines


def failures(results: dict[str, Any]) -> list[str]:
    failed = [
        f"{cell['scheme']}, {cell['model']}, {cell['tokens']} tokens, "
        f"{run['contender']} {run['mode']}: {run['failure']}"
        for cell in results["cells"]
        for run in cell["runs"]
        if "failure" in run
    ]
    return [*failed, *results["skipped"]]


def report(results: dict[str, Any]) -> str:
    lines = [
        f"{results['machine']}, in microseconds. Means are geometric. moeq and PyTorch are whole "
        "layers, and the others two GEMMs alone.",
        "* Recorded earlier on an H200."
        if _is_like_the_records(results)
        else "The recorded peers and the targets are left out, as they are an H200's with sm90.",
    ]
    for scheme in dict.fromkeys(cell["scheme"] for cell in results["cells"]):
        cells = comparisons(results, scheme)
        lines += [
            "",
            scheme,
            "",
            *_table(cells),
            "",
            *_verdict(scheme, cells, _is_like_the_records(results)),
        ]
    return "\n".join([*lines, *(f"Failed: {failure}" for failure in failures(results))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print the tables of a run of peers.py.")
    parser.add_argument("results", type=Path)
    print(report(json.loads(parser.parse_args().results.read_text())))
