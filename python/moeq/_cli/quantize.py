"""`moeq quantize` and `moeq convert`."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from moeq import _core
from moeq._cli.card import Card
from moeq._cli.options import place_of, require
from moeq._cli.report import format_plan
from moeq._cli.source_runs import SourceRuns
from moeq._progress import progress_bar
from moeq._sizes import size_text
from moeq._sources import Warn, examine, find_checkpoint, local_path
from moeq._terminal import one_line, warn
from moeq._writing import write_checkpoint

Plan = dict[str, Any]


def _write(
    source: Path,
    options: argparse.Namespace,
    card: Card,
    warn: Warn,
    quantization: _core.Quantization | None = None,
    runs: SourceRuns | None = None,
) -> Plan:
    plan: Plan = {}

    def make_card(plan_text: str, source_card: bytes) -> str:
        plan.update(json.loads(plan_text))
        return card(plan, source_card)

    with progress_bar("Writing", of_bytes=True) as progress:
        writer = _core.CheckpointWriter(
            source,
            local_path(options.target),
            quantization,
            options.format,
            progress,
            runs.calibration if runs else None,
            warn,
            options.max_shard_size,
            make_card,
        )
        warnings = write_checkpoint(writer, runs.round_expert if runs else None)
    for warning in warnings:
        warn(warning)
    return plan


def _print_summary(options: argparse.Namespace) -> None:
    target = local_path(options.target)
    experts = _core.Model(target, None).summarize_experts()
    print(
        f"Wrote {one_line(target)}: experts of {size_text(experts.bytes)}, "
        f"{experts.bytes / (2 * experts.weights):.0%} of bf16; "
        f"{experts.scheme or 'several schemes'}"
    )


def _is_inline(config: str) -> bool:
    return config.lstrip().startswith("{")


def _read_config(config: str) -> str:
    try:
        text = config if _is_inline(config) else local_path(config).read_text("utf-8")
    except UnicodeDecodeError:
        raise _core.Error(f"{config}: found another encoding, expected UTF-8") from None
    if not text:
        raise _core.Error(f"{config}: found an empty file, expected mix_quant settings")
    return text


def _quantization(options: argparse.Namespace, scheme: str | None) -> _core.Quantization:
    quantization = _core.Quantization()
    if options.config is not None:
        quantization.config = _read_config(options.config)
        if not _is_inline(options.config):
            _core.check_settings(quantization, one_line(options.config))
    if scheme is not None:
        quantization.scheme = scheme
    for name in ("exceptions", "dense", "group_size", "hadamard_block", "ignore", "rounding"):
        if (value := getattr(options, name)) is not None:
            setattr(quantization, name, value)
    return quantization


class Job:
    """One `moeq quantize`. Making it checks the options, and reads the calibration text."""

    def __init__(self, options: argparse.Namespace, warn: Warn) -> None:
        self._options, self._warn = options, warn
        self._has_budget = options.bits is not None or options.size is not None
        self._own_bits: float | None = None  # The budget that comes with --scheme best.
        self.picked: str | None = None
        if ((scheme := options.scheme) or "").lower() == "best":
            scheme, bits = _core.best_for(options.format)
            if bits and not self._has_budget:
                self._has_budget, self._own_bits = True, bits
            budget = f" --bits {bits}" if self._own_bits else ""
            self.picked = f"In this format, best is --scheme {scheme}{budget}"
        needs_text = ["static", "calibration_tokens", *["device"] * (not self._has_budget)]
        require(options, "calibration", *needs_text)
        self._quantization = _quantization(options, scheme)
        self._runs = SourceRuns(options, warn)

    def run(self) -> Plan:
        options, runs, place = self._options, self._runs, place_of(self._options)
        if options.dry_run and not self._has_budget:
            with suppress(_core.ValuesNeeded):
                return examine(options.source, place, self._plan, self._warn)
        runs.source = source = find_checkpoint(options.source, place, self._judge, self._warn)
        if self._has_budget:
            planner = self._planner(source)
            self._quantization = planner.choose(runs.costs() if planner.has_choice else [])
        if options.dry_run:
            return self._plan(source)
        card = Card(source, options, self._warn, self._quantization.config, self.picked)
        plan = _write(source, options, card, self._warn, self._quantization, runs)
        for warning in runs.warnings():
            self._warn(warning)
        return plan

    def _plan(self, source: Path) -> Plan:
        request = self._quantization, self._options.format, self._runs.calibration
        plan: Plan = json.loads(_core.plan_checkpoint(source, *request))
        return plan

    def _planner(self, source: Path) -> _core.WidthPlanner:
        options = self._options
        planner = _core.WidthPlanner(
            source,
            self._quantization,
            options.format,
            self._runs.calibration,
            self._own_bits or options.bits,
            options.size,
            may_be_passed=self._own_bits is not None,
        )
        self._check_destination()
        return planner

    def _check_destination(self) -> None:
        if not self._options.dry_run:
            _core.check_destination(local_path(self._options.target))

    def _judge(self, headers: Path) -> None:
        self._check_destination()
        (self._planner if self._has_budget else self._plan)(headers)


def run_quantize(options: argparse.Namespace) -> None:
    job = Job(options, warn)
    if job.picked:
        print(job.picked, flush=True)
    plan = job.run()
    if options.dry_run:
        print(format_plan(plan))
    else:
        _print_summary(options)


def run_convert(options: argparse.Namespace) -> None:
    def judge(headers: Path) -> None:
        _core.check_destination(local_path(options.target))
        _core.plan_checkpoint(headers, None, options.format, None)

    source = find_checkpoint(options.source, place_of(options), judge, warn)
    _write(source, options, Card(source, options, warn), warn)
    _print_summary(options)
