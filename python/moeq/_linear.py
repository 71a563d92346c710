"""Dense layers from a checkpoint: whole, fused, or one rank's part."""

from collections.abc import Sequence

import torch

from moeq import _core
from moeq._parallel.shards import Shard, parse_shard
from moeq._sources import QuantizationRequest, Source, find_checkpoint, parse_quantization
from moeq._torch.devices import Device, check_device, follow_thread_setting
from moeq._torch.modules import Linear, is_reference
from moeq._torch.tensors import read_tensor


def _bias(checkpoint: _core.Model, module: str) -> torch.Tensor:
    rows = checkpoint.linear_block(module).matrices[0].rows
    if not checkpoint.has_tensor(f"{module}.bias"):
        return torch.zeros(rows)
    bias = read_tensor(checkpoint, f"{module}.bias").float()
    if bias.shape != (rows,):
        raise _core.Error(f"{module}.bias: found the shape {[*bias.shape]}, expected [{rows}]")
    return bias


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
    target, reference = check_device(device), is_reference(backend)
    rank, ranks = parse_shard(shard)
    if split not in ("rows", "columns"):
        raise _core.Error(f"split: found {split!r}, expected 'rows' or 'columns'")
    names = [module] if isinstance(module, str) else [*module]
    if not names or not all(isinstance(name, str) for name in names):
        raise _core.Error(f"module: found {module!r}, expected a name or a list of names")

    follow_thread_setting()
    request = parse_quantization(quantization)
    folder = find_checkpoint(path, judge=lambda each: _core.Model(each, request).linear(names[0]))
    checkpoint = _core.Model(folder, request)
    source = checkpoint.linear_shard(names, rank, ranks, split == "rows")
    linear = Linear(source.layout, target, reference)._read(source)

    has_bias = any(checkpoint.has_tensor(f"{name}.bias") for name in names)
    # Where the outputs are summed, only the first rank adds it.
    if has_bias and (split == "rows" or rank == 0):
        parts = ranks if split == "rows" else 1
        bias = torch.cat([_bias(checkpoint, name).chunk(parts)[rank] for name in names])
        linear.bias = torch.nn.Parameter(bias.to(target), requires_grad=False)
    return linear
