"""Makes copies of a packed expert differ, at the cost of one more copy."""

import json

import torch
from torch.nn.functional import pad

from moeq._torch import ops


def _with_whole_runs(orders: torch.Tensor, length: int) -> torch.Tensor:
    """Gathers each aligned run of that length where its last member stands, in the same order."""
    count = orders.shape[1]
    places = orders.argsort()[:, : count - count % length]
    ends = places.unflatten(1, (count // length, length)).amax(2).repeat_interleave(length, 1)
    # What fills no run comes last.
    ends = pad(ends, (0, count % length), value=count)
    return orders.gather(1, ends.gather(1, orders).argsort(stable=True))


def shuffle_rows(blocks: torch.Tensor, layout: str) -> None:
    """Gives each matrix of each of the blocks [experts, bytes] its own order of tile rows.

    Each keeps its codes and scales. A last row with padding stays where it is. The 128 outputs that
    share a scale in block FP8 stay together, as in a real model, since the kernels gain from that.
    """
    generator = torch.Generator().manual_seed(0)
    # A tile has 32 outputs of gate and up, or 64 of down.
    runs = (4, 2) if json.loads(layout)["kinds"][0]["down"]["group_rows"] > 1 else (1, 1)
    matrices = ops.layer_of(layout).whole_tile_rows
    for (start, count, row_bytes), run in zip(matrices, runs, strict=True):
        orders = torch.rand(len(blocks), count, generator=generator).argsort()
        for block, order in zip(
            blocks, _with_whole_runs(orders, run).to(blocks.device), strict=True
        ):
            tiles = block[start : start + count * row_bytes].view(count, row_bytes)
            tiles.copy_(tiles.index_select(0, order))
