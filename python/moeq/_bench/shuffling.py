"""Makes copies of a packed expert differ, at the cost of one more copy."""

import json
from typing import Any

import torch

# The sizes are those of docs/packed-format.md.
_TILE_ROWS, _TILE_COLUMNS, _MATRIX_ALIGNMENT = 64, 128, 512


def _tile_bytes(scheme: dict[str, Any]) -> int:
    if scheme["weights"] == "fp4":
        scales = _TILE_ROWS * _TILE_COLUMNS // int(scheme["group_size"])
        return (
            _TILE_ROWS * _TILE_COLUMNS // 2 + scales + (16 if scheme["scale_type"] == "e4m3" else 0)
        )
    # The benchmark's other schemes have one group in a tile.
    bits = 4 if scheme["weights"] == "int4" else 8
    of_group = (2 if scheme["scale_type"] == "bf16" else 4) + int(scheme["zero_points"])
    return _TILE_ROWS * (_TILE_COLUMNS * bits // 8 + of_group)


def shuffle_rows(blocks: torch.Tensor, layout: str) -> None:
    """Gives both matrices of each of the blocks [experts, bytes] their own order of tile rows.

    Each keeps its codes and scales. A last row with padding stays where it is.
    """
    [kind] = json.loads(layout)["kinds"]
    hidden, size = kind["hidden"], kind["intermediate"]
    generator, start = torch.Generator().manual_seed(0), 0
    for name, rows, columns in (("gate", 2 * size, hidden), ("down", hidden, size)):
        row_bytes = -(-columns // _TILE_COLUMNS) * _tile_bytes(kind[name])
        whole = rows // _TILE_ROWS
        orders = torch.rand(len(blocks), whole, generator=generator).argsort().to(blocks.device)
        for block, order in zip(blocks, orders, strict=True):
            tiles = block[start : start + whole * row_bytes].view(whole, row_bytes)
            tiles.copy_(tiles.index_select(0, order))
        matrix_bytes = -(-rows // _TILE_ROWS) * row_bytes
        start += -(-matrix_bytes // _MATRIX_ALIGNMENT) * _MATRIX_ALIGNMENT
    assert start == blocks.shape[1]
