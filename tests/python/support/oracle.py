"""The layer in plain PyTorch, and readers of int4 blocks that follow docs/packed-format.md.

It shares no code with the library.
"""

import math

import torch


def hadamard(values, block):
    index = range(block)
    signs = torch.tensor([[(-1) ** (i & j).bit_count() for j in index] for i in index])
    matrix = signs.to(values.dtype) / math.sqrt(block)
    return (values.unflatten(-1, (-1, block)) @ matrix).flatten(-2)


def fake_fp8(x, group=None, scale=None, power_of_two=False):
    if group:
        parts = x.split(group, dim=-1)
        return torch.cat([fake_fp8(part, power_of_two=power_of_two) for part in parts], dim=-1)
    if scale is None:
        scale = x.abs().amax(dim=-1, keepdim=True) / 448
    if power_of_two:
        scale = scale.double().log2().ceil().exp2().to(x.dtype)
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def layer(gate_up, down, x, ids, weights, first=None, second=None):
    """`first` and `second` take (row, expert), and stand for what is done to the two inputs."""
    y = torch.zeros(x.shape, dtype=torch.float64)
    for token, (choices, factors) in enumerate(zip(ids.tolist(), weights.tolist(), strict=True)):
        for expert, factor in zip(choices, factors, strict=True):
            row = first(x[token].float(), expert) if first else x[token]
            gate, up = (gate_up[expert].double() @ row.double()).float().chunk(2)
            row = torch.nn.functional.silu(gate) * up
            row = second(row, expert) if second else row
            y[token] += factor * (down[expert].double() @ row.double())
    return y


def _read_matrix(block, start, row_tiles, columns, has_two_levels):
    """The weights as [row tile, half, pair, column], and the start of the next matrix."""
    column_tiles = -(-columns // 128)
    size = row_tiles * column_tiles * 4224
    tiles = block[start : start + size].view(row_tiles, column_tiles, 4224)
    # slab, pair, thread, run, byte
    codes = tiles[..., :4096].reshape(row_tiles, column_tiles, 2, 32, 4, 4, 4).int()
    nibbles = torch.stack([codes & 15, codes >> 4])
    zigzag = torch.where(nibbles % 2 == 0, nibbles // 2, -(nibbles + 1) // 2)
    values = nibbles - 8 if has_two_levels else zigzag
    values = values.permute(1, 0, 4, 2, 3, 6, 5, 7).reshape(row_tiles, 2, 32, column_tiles, 128)
    if has_two_levels:
        stored = tiles[..., 4096:].unflatten(-1, (32, 2, 2)).int()
        stored = torch.stack([stored & 15, stored >> 4], dim=-1).flatten(-2).permute(0, 3, 2, 1, 4)
        rows = block[start + size :][: 128 * row_tiles].view(torch.bfloat16).view(-1, 32, 2)
        scales = stored.where(stored >= 8, stored - 15) * rows.mT[..., None, None].float()
        weights = values * scales.repeat_interleave(32, dim=-1)
        size += 128 * row_tiles
    else:
        scales = tiles[..., 4096:].contiguous().view(torch.bfloat16).unflatten(-1, (32, 2))
        weights = values * scales.permute(0, 3, 2, 1).float().unsqueeze(-1)
    return weights.flatten(-2)[..., :columns], start + -(-size // 512) * 512


def read_int4_block(block, hidden, size, has_two_levels=False):
    """Of W4AFP8, or of two-level scales: gate_up [2I, H] and down [H, I], as they are rotated."""
    gate_up, start = _read_matrix(block, 0, -(-size // 32), hidden, has_two_levels)
    down, end = _read_matrix(block, start, -(-hidden // 64), size, has_two_levels)
    assert end == len(block)
    return gate_up.transpose(0, 1).flatten(1, 2)[:, :size].flatten(0, 1), down.flatten(0, 2)[
        :hidden
    ]
