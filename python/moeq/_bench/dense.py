"""Times a dense block-FP8 layer, with its activation quantization."""

import copy
from collections.abc import Iterator
from functools import partial

import torch

from moeq import _core
from moeq._bench.cell import Cell, check, check_repeats, describe_tiles
from moeq._bench.timing import Roofline, time_calls
from moeq._torch import ops
from moeq._torch.modules import Linear

SHAPES = ((7168, 2048), (4096, 8192))
_COPIES = 16  # Together they do not fit into any cache.


def quantize_linear(weight: torch.Tensor) -> Linear:
    source = _core.LayerSource.quantizing_linear(weight, "fp8-block")
    return Linear(source.layout, weight.device, False)._read(source)


def _reference(host: Linear, x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return ops.run_linear(x[rows].float().cpu(), host.blocks, host._layout, True)


def dense_cells(
    token_counts: list[int], device: torch.device, roofline: Roofline, *, baseline: bool
) -> Iterator[Cell]:
    for rows, columns in SHAPES:
        weight = (torch.randn(rows, columns, device=device) * columns**-0.5).bfloat16()
        host = quantize_linear(weight.cpu())
        first = copy.deepcopy(host).to(device)
        linears = [copy.deepcopy(first) for _ in range(_COPIES)]
        weights = [weight.clone() for _ in range(_COPIES if baseline else 0)]
        name = f"{rows}x{columns}"
        for tokens in token_counts:
            x = torch.randn(tokens, columns, dtype=torch.bfloat16, device=device)
            count = _COPIES if x.is_cuda or tokens <= 16 else 1
            calls = [partial(linear, x) for linear in linears[:count]]
            timing = time_calls(calls, device)
            distance = check(name, timing.output, host._layout, partial(_reference, host, x))
            check_repeats(name, timing.output, calls[-1])
            plain = [partial(torch.nn.functional.linear, x, w) for w in weights[:count]]
            size = len(host.blocks) + x.nbytes + timing.output.nbytes
            yield Cell(
                "dense fp8",
                name,
                tokens,
                timing.microseconds,
                roofline.microseconds(size, 2 * tokens * rows * columns, _core.Activations.FP8),
                time_calls(plain, device).microseconds if baseline else None,
                distance,
                tiles=describe_tiles(host._layout, tokens, 1, device),
            )
