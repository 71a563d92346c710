"""The subcommands that are a few lines each."""

import argparse
import json
from pathlib import Path
from typing import Any

from moeq import _core
from moeq._cli import heat_map
from moeq._cli.options import place_of, require
from moeq._cli.report import format_report
from moeq._cli.verify import add_costs, name_of, past_the_limit, report_lines, verify
from moeq._lazy import require_torch
from moeq._sources import examine, find_checkpoint, local_path
from moeq._terminal import printable


def _inspect(folder: Path) -> Any:
    return json.loads(_core.Model(folder, None).inspect())


def run_inspect(options: argparse.Namespace) -> None:
    report = examine(options.source, place_of(options), _inspect)
    print(json.dumps(report, indent=2) if options.json else format_report(report))


def run_verify(options: argparse.Namespace) -> None:
    of_source = "against_revision", "against_subfolder"
    require(options, "against", "threshold", "heat_map", "weights_only", *of_source)
    if options.heat_map == "" and options.json:
        options.parser.error("--heat-map needs a picture's name beside --json")
    if picture := options.heat_map and local_path(options.heat_map):
        heat_map.require_drawable(picture)
    source = None
    if options.against is not None:
        source = find_checkpoint(options.against, place_of(options, "against_"))
    folder = find_checkpoint(options.source, place_of(options))
    report = verify(folder, source, options.threshold)
    if source and not options.weights_only:
        add_costs(report, source)
    lines = [*report_lines(report)]
    if options.heat_map == "":
        lines += ["", *heat_map.as_text(report["experts"])]
    print(json.dumps(report, indent=2) if options.json else printable(lines), flush=True)
    if picture:
        heat_map.draw(report["experts"], picture)
    if failed := past_the_limit(report):
        worst = failed[0]
        raise _core.Error(
            f"{folder}: {name_of(worst)}: found an error of {worst['error']:.2%}, "
            f"expected at most {worst['limit']:.2%}; past their limits: {len(failed)}"
        )


def run_generate(options: argparse.Namespace) -> None:
    with require_torch("moeq generate"):
        from moeq._cli.generate import generate
    generate(options)


def run_chat(options: argparse.Namespace) -> None:
    with require_torch("moeq chat"):
        from moeq._cli.chat import chat
    chat(options)


def run_bench(options: argparse.Namespace) -> None:
    with require_torch("moeq bench"):
        from moeq._bench import bench
    bench(
        device=options.device,
        schemes=options.scheme,
        models=options.model,
        token_counts=options.tokens,
        routings=options.routing,
        cliffs=options.cliffs,
        baseline=not options.no_baseline,
        stages=not options.no_stages,
        as_json=options.json,
    )
