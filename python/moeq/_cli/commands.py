"""What each subcommand does."""

import argparse
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from moeq import _core
from moeq._calibration.text import read_sample
from moeq._cli.report import format_evaluation, format_report, size_text
from moeq._cli.verify import name_of, past_the_limit, report_lines, verify
from moeq._lazy import require_torch
from moeq._progress import progress_bar
from moeq._sources import find_checkpoint, local_path
from moeq._terminal import one_line, printable, warn

if TYPE_CHECKING:
    import torch

    from moeq._calibration.calibrate import Calibrator

TOKENS = 16384


def _device(options: argparse.Namespace) -> "torch.device":
    """Calibrating and evaluating need only PyTorch's BLAS, so any GPU will do."""
    import torch

    from moeq._torch.devices import parse_device

    return parse_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def _write_calibrated(
    source: Path, options: argparse.Namespace, write: Callable[[_core.Calibration], list[str]]
) -> list[str]:
    tokens = options.calibration_tokens or TOKENS
    sample = read_sample(local_path(options.calibration), tokens)
    inputs = f"{tokens} tokens of {sample.digest()}"

    # Made for the first expert, so that what the core refuses is refused before PyTorch loads.
    @cache
    def calibrator() -> "Calibrator":
        with require_torch("--calibration"):
            from moeq._calibration.calibrate import Calibrator, read_inputs
        return Calibrator(read_inputs(source, sample, tokens, _device(options)), warn)

    warnings = write(_core.Calibration(lambda *turn: calibrator()(*turn), options.static, inputs))
    return warnings + calibrator().warnings()


def _write(options: argparse.Namespace, quantization: _core.Quantization | None) -> None:
    source, target = find_checkpoint(options.source, warn), local_path(options.target)
    with progress_bar("Writing", of_bytes=True) as progress:
        write = partial(
            _core.write_checkpoint,
            source,
            target,
            quantization,
            options.format,
            progress,
            warn=warn,
        )
        is_calibrated = quantization and options.calibration is not None
        warnings = _write_calibrated(source, options, write) if is_calibrated else write(None)
    for warning in warnings:
        warn(warning)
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


def _require(options: argparse.Namespace, needed: str, *dependents: str) -> None:
    """Refuses options that would do nothing without another."""
    for name in dependents:
        if getattr(options, name) and getattr(options, needed) is None:
            options.parser.error(f"--{name.replace('_', '-')} needs --{needed}")


def run_quantize(options: argparse.Namespace) -> None:
    _require(options, "calibration", "static", "calibration_tokens", "device")
    quantization = _core.Quantization()
    if options.config is not None:
        quantization.config = _read_config(options.config)
        if not _is_inline(options.config):
            _core.check_settings(quantization, one_line(options.config))
    for name in ("scheme", "dense", "group_size", "hadamard_block", "ignore", "rounding"):
        if (value := getattr(options, name)) is not None:
            setattr(quantization, name, value)
    _write(options, quantization)


def run_convert(options: argparse.Namespace) -> None:
    _write(options, None)


def run_inspect(options: argparse.Namespace) -> None:
    report = json.loads(_core.Model(find_checkpoint(options.source), None).inspect())
    print(json.dumps(report, indent=2) if options.json else format_report(report))


def run_verify(options: argparse.Namespace) -> None:
    _require(options, "against", "threshold", "heat_map")
    source = None if options.against is None else find_checkpoint(options.against)
    folder = find_checkpoint(options.source)
    report = verify(folder, source, options.threshold)
    lines = report_lines(report, options.heat_map)
    print(json.dumps(report, indent=2) if options.json else printable(lines), flush=True)
    if failed := past_the_limit(report):
        worst = failed[0]
        raise _core.Error(
            f"{folder}: {name_of(worst)}: found an error of {worst['error']:.2%}, "
            f"expected at most {worst['limit']:.2%}; past their limits: {len(failed)}"
        )


def run_eval(options: argparse.Namespace) -> None:
    with require_torch("moeq eval"):
        from moeq._calibration.evaluate import evaluate
    figures = evaluate(
        find_checkpoint(options.source),
        find_checkpoint(options.against),
        local_path(options.text),
        tokens=options.tokens,
        window=options.window,
        device=_device(options),
    )
    print(json.dumps(figures, indent=2) if options.json else format_evaluation(figures))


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
