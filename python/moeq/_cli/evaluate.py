"""`moeq eval`: runs what is asked for, lays it out, and judges it."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from moeq import _core
from moeq._calibration.text import read_sample
from moeq._cli.options import TOKENS, linear_algebra_device, place_of, require
from moeq._lazy import require_extra, require_torch
from moeq._sources import find_checkpoint, local_path
from moeq._terminal import printable

_WINDOW = 2048
_BATCH_SIZE = 8


def _text_lines(figures: dict[str, Any]) -> Iterator[str]:
    change = figures["perplexity"] / figures["source_perplexity"] - 1
    error = figures["ratio_error"]
    rows = {
        "Perplexity": f"{figures['perplexity']:.4f} ({change:+.2%} +- {error:.2%})",
        "Source's perplexity": f"{figures['source_perplexity']:.4f}",
        "KL divergence": f"{figures['kl']:.5f} +- {figures['kl_error']:.5f}",
        "Its 99th percentile": f"{figures['kl_p99']:.5f}",
        "Top-1 agreement": f"{figures['top1_agreement']:.2%}",
        "Predicted tokens": f"{figures['tokens']}",
    }
    yield from (f"{name:<21}{value}" for name, value in rows.items())


def _task_lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    def with_error(text: str, error: float | None) -> str:
        return text if error is None else f"{text} +- {error:.4f}"

    table = [("Task", "Metric", "Score", "Source", "Change", "Problems")] + [
        (
            row["task"],
            row["metric"],
            with_error(f"{row['score']:.4f}", row["error"]),
            f"{row['source_score']:.4f}",
            with_error(f"{row['score'] - row['source_score']:+.4f}", row["paired_error"]),
            str(row["problems"] or ""),
        )
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield from ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)


def _lines(reports: list[dict[str, Any]]) -> Iterator[str]:
    for index, report in enumerate(reports):
        if len(reports) > 1:
            yield from [""] * (index > 0) + [report["checkpoint"]]
        if "kl" in report:
            yield from _text_lines(report)
        if "tasks" in report:
            yield from [""] * ("kl" in report) + [*_task_lines(report["tasks"])]


def run_eval(options: argparse.Namespace) -> None:
    if options.text is None and options.tasks is None:
        options.parser.error("one of --text and --tasks is needed")
    require(options, "text", "tokens", "window", "max_kl")
    require(options, "tasks", "task_folder", "limit", "shots", "batch_size", "chat")
    with require_torch("moeq eval"):
        from moeq._calibration.evaluate import evaluate
        from moeq._torch.devices import kernels_device
    device = linear_algebra_device(options)
    if options.tasks:
        with require_extra("--tasks", "tasks"):
            from moeq._tasks.scores import Tasks, score
        tasks = Tasks(
            options.tasks,
            options.task_folder and local_path(options.task_folder),
            options.limit,
            options.shots,
            options.batch_size or _BATCH_SIZE,
            options.chat,
        )
    folders = [find_checkpoint(name, place_of(options)) for name in options.source]
    source = find_checkpoint(options.against, place_of(options, "against_"))
    reports: list[dict[str, Any]] = [{"checkpoint": name} for name in options.source]
    if options.text is not None:
        tokens, window = options.tokens or TOKENS, options.window or _WINDOW
        text = read_sample(local_path(options.text), tokens)
        results = evaluate(folders, source, text, tokens=tokens, window=window, device=device)
        reports = [report | figures for report, figures in zip(reports, results, strict=True)]
    if options.tasks:
        scores = score(folders, source, tasks, kernels_device(device))
        reports = [report | {"tasks": rows} for report, rows in zip(reports, scores, strict=True)]

    shown = reports if len(reports) > 1 else reports[0]
    print(json.dumps(shown, indent=2) if options.json else printable(_lines(reports)), flush=True)
    if options.max_kl is not None:
        worst = max(reports, key=lambda report: report["kl"])
        if worst["kl"] > options.max_kl:
            raise _core.Error(
                f"{worst['checkpoint']}: found a KL divergence of {worst['kl']:.5f}, "
                f"expected at most {options.max_kl}"
            )
