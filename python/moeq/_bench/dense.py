"""Times a dense block-FP8 layer, with its activation quantization."""

import copy
from collections.abc import Iterator
from functools import partial

import torch

from moeq import _core, _ops
from moeq._bench.cell import Cell, check, describe_tiles
from moeq._bench.timing import Ceilings, time_calls
from moeq._modules import Linear

SHAPES = ((7168, 2048), (4096, 8192))
_COPIES = 16  # Together they do not fit into any cache.


def dense_cells(
    token_counts: list[int], device: torch.device, ceilings: Ceilings
) -> Iterator[Cell]:
    for rows, columns in SHAPES:
        weight = (torch.randn(rows, columns) * columns**-0.5).bfloat16()
        source = _core.LayerSource.quantizing_linear(_ops.export(weight), "fp8-block")
        host = Linear(source.layout, torch.device("cpu"), False)._read(source)
        linears = [copy.deepcopy(host).to(device) for _ in range(_COPIES)]
        weights = [weight.to(device, copy=True) for _ in range(_COPIES)]
        name = f"{rows}x{columns}"
        for tokens in token_counts:
            x = torch.randn(tokens, columns, dtype=torch.bfloat16, device=device)
            count = _COPIES if x.is_cuda or tokens <= 16 else 1
            timing = time_calls([partial(linear, x) for linear in linears[:count]], device)
            baseline = [partial(torch.nn.functional.linear, x, w) for w in weights[:count]]
            size = len(host.blocks) + x.nbytes + timing.output.nbytes
            yield Cell(
                "dense fp8",
                name,
                tokens,
                timing.microseconds,
                ceilings.floor(size, 2 * tokens * rows * columns, True),
                time_calls(baseline, device).microseconds,
                check(name, timing.output, (x,), host.blocks, source.layout),
                tiles=describe_tiles(source.layout, tokens, 1, device),
            )
