"""Modules that take the place of a model's large ones, and read their weights only when called."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moeq import _core
from moeq._calibration.declared import Call, read_linear, run_linear
from moeq._hf.pretrained import wrong_shape
from moeq._torch.tensors import read_as_floats, read_tensor


class StandIns:
    def __init__(self, folder: Path, checkpoint: _core.Model, device: torch.device) -> None:
        self.folder, self.checkpoint, self.device = folder, checkpoint, device
        self.run_experts: Callable[[Call], torch.Tensor]
        self.is_built = False
        self._held: dict[tuple[str, str], Any] = {}

    def experts(self, layer: int) -> torch.nn.Module:
        return _Experts(self, layer)

    def linear(self, module: str, plain: torch.nn.Linear, is_quantized: bool) -> torch.nn.Module:
        return _Linear(self, module, plain, is_quantized)

    def hold(self, module: str, form: str, read: Callable[[], Any]) -> Any:
        """What is read stays until `let_go`, so that every batch need not read it again."""
        if (module, form) not in self._held:
            self._held[module, form] = read()
        return self._held[module, form]

    def let_go(self) -> None:
        self._held.clear()


class _Experts(torch.nn.Module):
    def __init__(self, owner: StandIns, layer: int) -> None:
        super().__init__()
        self._owner, self._layer = owner, layer

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self._owner.run_experts(Call(self._layer, x, ids, weights))


class _Linear(torch.nn.Module):
    def __init__(
        self, owner: StandIns, module: str, plain: torch.nn.Linear, is_quantized: bool
    ) -> None:
        super().__init__()
        self._owner, self._module, self._is_quantized = owner, module, is_quantized
        self.out_features, self.in_features = plain.weight.shape
        self.bias = plain.bias

    def _read_weight(self) -> torch.Tensor:
        owner, name = self._owner, f"{self._module}.weight"
        if self._is_quantized:
            weight = read_as_floats(owner.checkpoint, self._module)
        else:
            weight = read_tensor(owner.checkpoint, name)
        if weight.shape != (shape := (self.out_features, self.in_features)):
            raise wrong_shape(owner.folder, name, weight.shape, shape)
        return weight.to(owner.device).float()

    @property
    def weight(self) -> torch.Tensor:
        """Some models multiply by it themselves, and some initialize it while they are built."""
        if not self._owner.is_built:
            return torch.empty(self.out_features, self.in_features, device="meta")
        weight: torch.Tensor = self._owner.hold(self._module, "floats", self._read_weight)
        return weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The kernels have no derivative.
        if not self._is_quantized or x.requires_grad:
            return torch.nn.functional.linear(x, self.weight, self.bias)
        owner, module = self._owner, self._module
        packed = owner.hold(
            module, "packed", lambda: read_linear(owner.checkpoint, module, owner.device)
        )
        y = run_linear(packed, x)
        return y if self.bias is None else y + self.bias
