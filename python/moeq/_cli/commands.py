"""The subcommands that are a few lines each."""

import argparse
import json

from moeq import _core
from moeq._cli.options import require
from moeq._cli.report import format_report
from moeq._cli.verify import add_costs, name_of, past_the_limit, report_lines, verify
from moeq._lazy import require_torch
from moeq._sources import find_checkpoint
from moeq._terminal import printable


def run_inspect(options: argparse.Namespace) -> None:
    report = json.loads(_core.Model(find_checkpoint(options.source), None).inspect())
    print(json.dumps(report, indent=2) if options.json else format_report(report))


def run_verify(options: argparse.Namespace) -> None:
    require(options, "against", "threshold", "heat_map", "weights_only")
    source = None if options.against is None else find_checkpoint(options.against)
    folder = find_checkpoint(options.source)
    report = verify(folder, source, options.threshold)
    if source and not options.weights_only:
        add_costs(report, source)
    lines = report_lines(report, options.heat_map)
    print(json.dumps(report, indent=2) if options.json else printable(lines), flush=True)
    if failed := past_the_limit(report):
        worst = failed[0]
        raise _core.Error(
            f"{folder}: {name_of(worst)}: found an error of {worst['error']:.2%}, "
            f"expected at most {worst['limit']:.2%}; past their limits: {len(failed)}"
        )


def run_generate(options: argparse.Namespace) -> None:
    with require_torch("moeq generate"):
        from moeq._cli.generate import generate
    generate(
        options.source,
        options.prompt,
        device=options.device,
        quantization=options.quantization,
        max_new_tokens=options.max_new_tokens,
        raw=options.raw,
        decoding=options.decoding,
    )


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
