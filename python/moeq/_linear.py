"""Dense layers from a checkpoint: whole, fused, or one rank's part."""

from collections.abc import Sequence

import torch

from moeq import _core
from moeq._parallel.shards import Shard, parse_shard
from moeq._sources import QuantizationRequest, Source, find_checkpoint, parse_quantization
from moeq._torch.devices import Device, check_device, follow_thread_setting
from moeq._torch.modules import Linear, is_reference
from moeq._torch.tensors import read_tensor


def _even_part(module: str, size: int, what: str, shard: Shard) -> tuple[int, int]:
    """(first, count)"""
    rank, ranks = shard
    if size % ranks:
        raise _core.Error(f"{module}: found {size} {what}, expected a multiple of {ranks} ranks")
    return rank * size // ranks, size // ranks


def load_linear(
    path: Source,
    module: str | Sequence[str],
    device: Device = "cpu",
    quantization: QuantizationRequest = None,
    backend: str = "auto",
    *,
    shard: Shard | None = None,
    split: str = "rows",
) -> Linear:
    """Loads a linear layer by its full name, or several as one, whose outputs stand side by side.

    With `shard=(rank, ranks)` it has an equal part of each one's "rows", which are its outputs, or
    of its "columns". In the latter case the ranks' outputs sum to the layer's.
    """
    target, reference, own = check_device(device), is_reference(backend), parse_shard(shard)
    if split not in ("rows", "columns"):
        raise _core.Error(f"split: found {split!r}, expected 'rows' or 'columns'")
    names = [module] if isinstance(module, str) else [*module]
    if not names or not all(isinstance(name, str) for name in names):
        raise _core.Error(f"module: found {module!r}, expected a name or a list of names")
    of_rows, of_columns = (own, (0, 1)) if split == "rows" else ((0, 1), own)

    follow_thread_setting()
    checkpoint = _core.Model(find_checkpoint(path), parse_quantization(quantization))
    matrices = [checkpoint.linear_block(name).matrices[0] for name in names]
    parts = [
        (name, *_even_part(name, matrix.rows, "outputs", of_rows))
        for name, matrix in zip(names, matrices, strict=True)
    ]
    columns = _even_part(names[0], matrices[0].columns, "inputs", of_columns)
    for name, matrix in zip(names, matrices, strict=True):
        if matrix.columns != matrices[0].columns:
            raise _core.Error(
                f"{name}: found {matrix.columns} inputs, expected {matrices[0].columns} "
                f"as in {names[0]}"
            )
    source = checkpoint.linear_parts(parts, *columns)
    linear = Linear(source.layout, target, reference)._read(source)

    def bias_of(name: str, rows: int) -> torch.Tensor:
        if not checkpoint.has_tensor(f"{name}.bias"):
            return torch.zeros(rows)
        bias = read_tensor(checkpoint, f"{name}.bias").float()
        if bias.shape != (rows,):
            raise _core.Error(f"{name}.bias: found the shape {[*bias.shape]}, expected [{rows}]")
        return bias

    # Where the outputs are summed, only the first rank adds it.
    if of_columns[0] == 0 and any(checkpoint.has_tensor(f"{name}.bias") for name in names):
        biases = [
            bias_of(name, matrix.rows)[first : first + count]
            for (name, first, count), matrix in zip(parts, matrices, strict=True)
        ]
        linear.bias = torch.nn.Parameter(torch.cat(biases).to(target), requires_grad=False)
    return linear
