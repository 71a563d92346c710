"""`moeq quantize` and `moeq convert`."""

import argparse
import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from moeq import _core
from moeq._calibration.data_sets import names_data_set, read_data_set
from moeq._calibration.text import Sample, read_sample
from moeq._cli.options import TOKENS, linear_algebra_device, require
from moeq._cli.report import format_plan, size_text
from moeq._lazy import require_torch
from moeq._progress import progress_bar
from moeq._sources import find_checkpoint, local_path
from moeq._terminal import one_line, warn

if TYPE_CHECKING:
    import torch

    from moeq._calibration.calibrate import Calibrator
    from moeq._calibration.streamed import StreamedModel


class _SourceRuns:
    """All that needs the source to be run. Each part is made when it is first needed, so that what
    the core refuses is refused before PyTorch loads.
    """

    def __init__(self, source: Path, options: argparse.Namespace) -> None:
        self._source, self._options = source, options
        self._tokens = options.calibration_tokens or TOKENS
        self._sample: Sample | None = None
        self.calibration: _core.Calibration | None = None
        if (text := options.calibration) is None:
            return
        if names_data_set(text) and text != "self":
            self._sample = read_data_set(text, self._tokens)
        elif text != "self":
            self._sample = read_sample(local_path(text), self._tokens)
        inputs = f"{self._tokens} tokens of {self._sample.digest() if self._sample else text}"
        self.calibration = _core.Calibration(
            lambda *turn: self._calibrator(*turn), options.static, inputs
        )

    @cached_property
    def _model(self) -> "StreamedModel":
        with require_torch("--calibration" if self.calibration else "Choosing widths"):
            from moeq._calibration.streamed import StreamedModel
        return StreamedModel(self._source, linear_algebra_device(self._options), as_stored=True)

    @cached_property
    def _windows(self) -> "torch.Tensor":
        model = self._model
        from moeq._calibration.calibrate import WINDOW
        from moeq._calibration.sampling import sample_windows

        if self._sample:
            return model.windows(self._sample, WINDOW, self._tokens)
        return sample_windows(self._source, self._tokens, model.device)

    @cached_property
    def _calibrator(self) -> "Calibrator":
        model = self._model
        from moeq._calibration.calibrate import Calibrator
        from moeq._calibration.expert_inputs import ExpertInputs

        return Calibrator(ExpertInputs(model, self._windows), warn)

    def costs(self) -> list[list[float]]:
        model = self._model
        from moeq._calibration.sensitivity import sensitivities

        layers = sensitivities(model, self._windows if self.calibration else None)
        return [costs.sum(dim=1).tolist() for costs in layers.values()]

    def warnings(self) -> list[str]:
        return self._calibrator.warnings() if self.calibration else []


def _write(
    source: Path,
    options: argparse.Namespace,
    quantization: _core.Quantization | None = None,
    runs: _SourceRuns | None = None,
) -> None:
    target, calibration = local_path(options.target), runs.calibration if runs else None
    with progress_bar("Writing", of_bytes=True) as progress:
        warnings = _core.write_checkpoint(
            source, target, quantization, options.format, progress, calibration, warn
        )
    for warning in warnings + (runs.warnings() if runs else []):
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


def _pick_best(options: argparse.Namespace, has_budget: bool) -> tuple[str, float | None]:
    """The scheme, and the budget that comes with it unless the user has one."""
    scheme, bits = _core.best_for(options.format)
    bits = None if has_budget else bits
    print(f"In this format, best is --scheme {scheme}{f' --bits {bits}' * bool(bits)}", flush=True)
    return scheme, bits


def run_quantize(options: argparse.Namespace) -> None:
    has_budget = options.bits is not None or options.size is not None
    scheme, own_bits = options.scheme, None
    if (scheme or "").lower() == "best":
        scheme, own_bits = _pick_best(options, has_budget)
        has_budget = has_budget or own_bits is not None
    require(options, "calibration", "static", "calibration_tokens", *["device"] * (not has_budget))
    quantization = _quantization(options, scheme)
    source = find_checkpoint(options.source, warn)
    runs = _SourceRuns(source, options)
    if has_budget:
        planner = _core.WidthPlanner(
            source,
            quantization,
            options.format,
            runs.calibration,
            own_bits or options.bits,
            options.size,
            may_be_passed=own_bits is not None,
        )
        if not options.dry_run:
            _core.check_destination(local_path(options.target))
        quantization = planner.choose(runs.costs() if planner.has_choice else [])
    if options.dry_run:
        plan = _core.plan_checkpoint(source, quantization, options.format, runs.calibration)
        print(format_plan(json.loads(plan)))
    else:
        _write(source, options, quantization, runs)


def run_convert(options: argparse.Namespace) -> None:
    _write(find_checkpoint(options.source, warn), options)
