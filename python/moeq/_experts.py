"""One layer of experts, from a checkpoint or from tensors."""

import operator
from collections.abc import Sequence

import torch

from moeq import _core
from moeq._parallel.experts import ParallelExperts, describe_layers
from moeq._parallel.ranks import ExpertParallel, Ranks
from moeq._parallel.shards import Shard, parse_shard, read_experts
from moeq._sources import (
    QuantizationRequest,
    Source,
    find_checkpoint,
    parse_quantization,
    warn_of_second_rounding,
)
from moeq._torch import ops
from moeq._torch.devices import Device, check_device, follow_thread_setting, wait_for
from moeq._torch.modules import EmptyShard, Experts, is_reference


def _ids(subset: Sequence[int] | None) -> list[int] | None:
    try:
        ids = None if subset is None else [operator.index(expert) for expert in subset]
        if not ids or max(map(abs, ids)) < 2**31:
            return ids
    except TypeError:
        pass
    raise _core.Error(f"subset: found {subset!r}, expected a list of expert ids")


def load_experts(
    path: Source,
    layer: int = 0,
    device: Device = "cpu",
    quantization: QuantizationRequest = None,
    backend: str = "auto",
    parallel: ExpertParallel | None = None,
    *,
    shard: Shard | None = None,
    subset: Sequence[int] | None = None,
) -> Experts | EmptyShard:
    """Loads the routed experts of one layer, from a folder or a Hub name.

    `quantization`, a scheme name or a mix_quant dictionary, quantizes the checkpoint while it
    loads. `backend="reference"` is a slow, plain evaluation of what the checkpoint declares. With
    `parallel`, every rank calls this, and reads only the experts in its slots.

    With `shard=(rank, ranks)` it has some hidden units of every expert, and the ranks' outputs sum
    to the layer's. With `subset` it has those experts alone, and ids are places in that list.
    """
    target, reference = check_device(device), is_reference(backend)

    def open_layer() -> _core.LayerSource:
        follow_thread_setting()
        request = parse_quantization(quantization)
        folder = find_checkpoint(path, judge=lambda each: _core.Model(each, request).experts(layer))
        checkpoint = _core.Model(folder, request)
        source = checkpoint.experts(layer)
        warn_of_second_rounding(checkpoint, [layer])
        return source

    if parallel is None:
        return read_experts(open_layer(), target, reference, parse_shard(shard), _ids(subset))
    if shard is not None or subset is not None:
        raise _core.Error("found `parallel`, expected neither `shard` nor `subset` beside it")

    ranks = Ranks(parallel)

    def load_slots() -> Experts:
        source = open_layer()
        [start] = ranks.first_placements(layers=1, experts=ops.layer_of(source.layout).experts)
        return ParallelExperts(layer, source, start, ranks, target, reference)._read(source)

    return ranks.together(target, load_slots, lambda share: describe_layers(quantization, share))


def _readable(name: str, weights: object) -> torch.Tensor:
    """DLPack describes a subclass such as DTensor like any tensor, though it has no memory."""
    tensor = weights.detach() if isinstance(weights, torch.Tensor) else weights
    if type(tensor) is not torch.Tensor:
        raise _core.Error(f"{name}: found a {type(tensor).__name__}, expected a plain torch.Tensor")
    if tensor.is_meta:
        raise _core.Error(f"{name}: found it on meta, expected cpu or cuda")
    tensor = tensor.resolve_neg().contiguous()
    wait_for(tensor)
    return tensor


def quantize_experts(
    gate_up: torch.Tensor,
    down: torch.Tensor,
    scheme: QuantizationRequest = "w4afp8",
    device: Device = "cpu",
    backend: str = "auto",
) -> Experts:
    """Quantizes experts in memory: gate_up is [E, 2I, H], gate rows first; down is [E, H, I]."""
    target, reference = check_device(device), is_reference(backend)
    quantization = parse_quantization(scheme)
    if quantization is None:
        raise _core.Error("scheme: found None, expected a name such as 'w4afp8'")
    weights = _readable("gate_up", gate_up), _readable("down", down)
    source = _core.LayerSource.quantizing(*weights, quantization)
    return Experts(source.layout, target, reference)._read(source)
