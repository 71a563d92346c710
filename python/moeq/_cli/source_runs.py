"""What `moeq quantize` runs the source for: calibration, and what each expert's error costs."""

import argparse
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from moeq import _core
from moeq._calibration.data_sets import names_data_set, read_data_set
from moeq._calibration.text import Sample, read_sample
from moeq._cli.options import TOKENS, linear_algebra_device
from moeq._lazy import require_torch
from moeq._sources import local_path

if TYPE_CHECKING:
    import torch

    from moeq._calibration.calibrate import Calibrator
    from moeq._calibration.streamed import StreamedModel


class SourceRuns:
    """Each part is made when it is first needed, so that what the core refuses is refused before
    PyTorch loads. The text is read at once, and so before `source` has to be downloaded.
    """

    source: Path

    def __init__(self, options: argparse.Namespace, warn: Callable[[str], None]) -> None:
        self._options, self._warn = options, warn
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
        self.calibration = _core.Calibration(options.static, inputs)

    @cached_property
    def _model(self) -> "StreamedModel":
        with require_torch("--calibration" if self.calibration else "Choosing widths"):
            from moeq._calibration.streamed import StreamedModel
        return StreamedModel(self.source, linear_algebra_device(self._options), as_stored=True)

    @cached_property
    def _windows(self) -> "torch.Tensor":
        model = self._model
        from moeq._calibration.calibrate import WINDOW
        from moeq._calibration.sampling import sample_windows

        if self._sample:
            return model.windows(self._sample, WINDOW, self._tokens)
        return sample_windows(self.source, self._tokens, model.device)

    @cached_property
    def _calibrator(self) -> "Calibrator":
        model = self._model
        from moeq._calibration.calibrate import Calibrator
        from moeq._calibration.expert_inputs import ExpertInputs

        return Calibrator(ExpertInputs(model, self._windows), self._warn)

    def round_expert(self, expert: _core.ExpertToRound) -> None:
        self._calibrator(expert)

    def costs(self) -> list[list[float]]:
        model = self._model
        from moeq._calibration.sensitivity import sensitivities

        layers = sensitivities(model, self._windows if self.calibration else None)
        return [costs.sum(dim=1).tolist() for costs in layers.values()]

    def warnings(self) -> list[str]:
        return self._calibrator.warnings() if self.calibration else []
