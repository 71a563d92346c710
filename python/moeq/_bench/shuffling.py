"""Makes copies of a packed expert differ, at the cost of one more copy."""

import json

import torch
from torch.nn.functional import pad

from moeq._torch import ops


def _orders(
    blocks: int, count: int, runs: tuple[int, ...], generator: torch.Generator
) -> torch.Tensor:
    """Orders [blocks, count] in which aligned runs of these lengths stay such runs."""
    keys = torch.zeros(blocks, count, dtype=torch.int64)
    for length in (*runs, 1):
        places = torch.rand(blocks, count // length, generator=generator).argsort()
        # What fills no run comes last.
        places = pad(places.repeat_interleave(length, 1), (0, count % length), value=count)
        keys = keys * (count + 1) + places
    return keys.argsort()


def shuffle_rows(blocks: torch.Tensor, layout: str) -> None:
    """Gives each matrix of each of the blocks [experts, bytes] its own order of tile rows.

    Each keeps its codes and scales. A last row with padding stays where it is. The 128 outputs that
    share a scale in block FP8 stay together, as in a real model, since the kernels gain from that.
    """
    generator = torch.Generator().manual_seed(0)
    runs = (4, 2) if json.loads(layout)["kinds"][0]["down"]["group_rows"] > 1 else ()
    for start, count, row_bytes in ops.layer_of(layout).whole_tile_rows:
        orders = _orders(len(blocks), count, runs, generator).to(blocks.device)
        for block, order in zip(blocks, orders, strict=True):
            tiles = block[start : start + count * row_bytes].view(count, row_bytes)
            tiles.copy_(tiles.index_select(0, order))
