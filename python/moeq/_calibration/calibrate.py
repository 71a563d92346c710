"""Calibrated rounding: the linear algebra around the core's sweep.

src/quant/compensation.hpp has the method.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

import torch

from moeq import _core
from moeq._calibration.expert_inputs import MIN_TOKENS, ExpertInputs
from moeq._calibration.float_expert import dequantize, for_core
from moeq._terminal import ranges_text
from moeq._torch.devices import kernels_device

WINDOW = 512

_STATIC_INT8 = (
    "static int8 scales cannot hold both an expert's rare large inputs and its small ones, and "
    "can lose several times as much as dynamic ones; check the result with `moeq eval`"
)


@dataclass
class _Factors:
    """A Hessian as F' diag(cost) F, with the columns in the order of the panels."""

    panels: list[list[int]]
    order: torch.Tensor
    feedback: torch.Tensor
    cost: torch.Tensor


@cache
def _hadamard(block: int, device: torch.device) -> torch.Tensor:
    """The core's own rotation, as a matrix."""
    matrix = torch.eye(block, dtype=torch.float32, device="cpu")
    _core.rotate(matrix, block)
    return matrix.to(device)


def _rotated(matrix: _core.CompensatedMatrix, rows: torch.Tensor) -> torch.Tensor:
    if (block := matrix.hadamard_block) == 1:
        return rows
    return (rows.reshape(-1, block) @ _hadamard(block, rows.device)).view(rows.shape)


def _factor(matrix: _core.CompensatedMatrix, hessian: torch.Tensor) -> _Factors:
    hessian = _rotated(matrix, _rotated(matrix, hessian).T)
    panels = matrix.panels(hessian.diagonal().cpu().contiguous())
    order = torch.tensor(list(chain.from_iterable(panels)), device=hessian.device)
    # Cholesky's factor of the reversed order, reversed again, is the upper one that F needs.
    backwards = order.flip(0)
    upper = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
    return _Factors(panels, order, (upper / upper.diagonal()).T, upper.diagonal().square())


def _round_matrix(
    matrix: _core.CompensatedMatrix, weights: torch.Tensor, factors: _Factors
) -> None:
    # A column's weights become its errors once it is rounded.
    columns = _rotated(matrix, weights).T[factors.order]
    allocate = partial(torch.empty, dtype=torch.uint8, device=kernels_device(weights.device))
    end = 0
    for panel in factors.panels:
        first, end = end, end + len(panel)
        feedback = factors.feedback[first:end, first:end]
        carried = factors.feedback[first:end, :first] @ columns[:first]
        change = torch.linalg.solve_triangular(feedback, carried, upper=False, unitriangular=True)
        values = for_core(columns[first:end] + change)
        cost = for_core(factors.cost[first:end])
        matrix.round_panel(panel, values, for_core(feedback), cost, allocate)
        columns[first:end] -= values.to(columns.device)


class Calibrator:
    """Rounds the experts that the writer hands out, which come in order."""

    def __init__(self, inputs: ExpertInputs, warn: Callable[[str], None] = lambda _: None) -> None:
        self._inputs, self._warn = inputs, cache(warn)
        self._rarely_reached: dict[int, list[int]] = defaultdict(list)

    @torch.no_grad()
    def __call__(self, expert: _core.ExpertToRound) -> None:
        matrices = expert.matrices

        def observe(x: torch.Tensor, hidden: torch.Tensor, is_greeting: bool) -> None:
            for matrix, rows in zip(matrices, (x, x, hidden), strict=False):
                if matrix and matrix.has_static_scale:
                    # The greeting is the same in every chat, and so needs no room for more.
                    share = 1 / matrix.static_headroom if is_greeting else 1
                    matrix.cover_input(share * float(_rotated(matrix, rows).abs().max()))

        if any(m and m.has_static_scale and m.static_headroom == 1 for m in matrices):
            self._warn(_STATIC_INT8)
        weights = [dequantize(source, self._inputs.device) for source in expert.floats]
        hessians = self._inputs.hessians(expert.layer, expert.index, weights, observe)
        if hessians.tokens < MIN_TOKENS and expert.is_quantized:
            self._rarely_reached[expert.layer].append(expert.index)
        # Gate and up have one input and one scheme, and so share the factors.
        for indices, of_rows in (((0, 1), hessians.of_input), ((2,), hessians.of_hidden)):
            factors = None
            for index in indices:
                if matrix := matrices[index]:
                    factors = factors or _factor(matrix, of_rows)
                    _round_matrix(matrix, weights[index], factors)

    def warnings(self) -> list[str]:
        return [
            f"layer {layer}: fewer than {MIN_TOKENS} tokens reached the experts "
            f"{ranges_text(experts)}; they were calibrated on the whole layer's tokens too"
            for layer, experts in self._rarely_reached.items()
        ]
