"""Makes copies of a packed expert differ, at the cost of one more copy."""

import torch

from moeq._torch import ops


def shuffle_rows(blocks: torch.Tensor, layout: str) -> None:
    """Gives each matrix of each of the blocks [experts, bytes] its own order of tile rows.

    Each keeps its codes and scales. A last row with padding stays where it is.
    """
    generator = torch.Generator().manual_seed(0)
    for start, count, row_bytes in ops.layer_of(layout).whole_tile_rows:
        orders = torch.rand(len(blocks), count, generator=generator).argsort().to(blocks.device)
        for block, order in zip(blocks, orders, strict=True):
            tiles = block[start : start + count * row_bytes].view(count, row_bytes)
            tiles.copy_(tiles.index_select(0, order))
