"""An expert in fp32 on PyTorch's BLAS, for whoever needs the values within it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import linear, silu

from moeq import _core
from moeq._torch.devices import kernels_device


def dequantize(matrix: _core.Matrix, device: torch.device) -> torch.Tensor:
    weights = torch.empty(matrix.rows, matrix.columns, dtype=torch.float32)
    matrix.dequantize(weights)
    return weights.to(device)


def for_core(values: torch.Tensor) -> torch.Tensor:
    """On their own device, unless that is a GPU for which moeq has no kernels."""
    return values.to(kernels_device(values.device)).contiguous()


def routed_to(
    expert: int, ids: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens that chose an expert, and their routing weights as a column."""
    chosen = ids == expert
    tokens = chosen.any(dim=1).nonzero()[:, 0]
    return tokens, (weights * chosen).sum(dim=1, keepdim=True)[tokens].float()


def _activate(block: _core.Block, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    hidden = for_core(up).clone()
    block.activate(for_core(gate), hidden)
    return hidden.to(up.device)


class _CoresFunction(torch.autograd.Function):
    """The core has every family's function, but no derivative. Differences serve for that."""

    @staticmethod
    def forward(ctx: Any, block: _core.Block, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.block = block
        ctx.save_for_backward(gate, up)
        return _activate(block, gate.detach(), up.detach())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor, torch.Tensor]:
        gate, up = (factor.detach() for factor in ctx.saved_tensors)
        to_gate, to_up = (2**-8 * (factor.abs() + 2**-4) for factor in (gate, up))

        def change(in_gate: torch.Tensor | int, in_up: torch.Tensor | int) -> torch.Tensor:
            above = _activate(ctx.block, gate + in_gate, up + in_up)
            return (above - _activate(ctx.block, gate - in_gate, up - in_up)) * gradient / 2

        return None, change(to_gate, 0) / to_gate, change(0, to_up) / to_up


class FloatExpert:
    def __init__(self, block: _core.Block, weights: Sequence[torch.Tensor]) -> None:
        self.block = block
        self.gate, self.up, self.down = weights
        biases = self.down.new_tensor(block.biases())
        self._biases = biases.split([len(w) for w in weights]) if len(biases) else (None,) * 3

    @staticmethod
    def read(block: _core.Block, device: torch.device) -> "FloatExpert":
        """Quantized weights are read as floats, and their inputs stay as they are."""
        return FloatExpert(block, [dequantize(m.as_floats(), device) for m in block.matrices])

    def weigh(self, x: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The expert's input, and what its output is to be multiplied by."""
        return (x * weights, torch.ones_like(weights)) if self.block.weighs_input else (x, weights)

    def factors(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        up = linear(x, self.up, self._biases[1])
        return linear(x, self.gate, self._biases[0]) if self.block.has_gate else up, up

    def activate(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if self.block.is_swiglu:  # Its derivative is then exact.
            return silu(gate) * up
        hidden: torch.Tensor = _CoresFunction.apply(self.block, gate, up)
        return hidden

    def output(self, hidden: torch.Tensor) -> torch.Tensor:
        return linear(hidden, self.down, self._biases[2])

    def __call__(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        x, weights = self.weigh(x, weights)
        return self.output(self.activate(*self.factors(x))) * weights
