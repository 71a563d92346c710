"""The PyTorch operators. They hold no state: a layer is its buffers and its layout."""

from functools import cache, partial
from typing import Any

import torch

from moeq import _core
from moeq._torch.derivatives import without_derivatives
from moeq._torch.devices import follow_thread_setting

_ALL_STAGES = 2**31 - 1

_library = torch.library.Library("moeq", "DEF")
_library.define(
    "experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor blocks, Tensor addresses, "
    "str layout, bool reference) -> Tensor"
)
_library.define("linear(Tensor x, Tensor blocks, str layout, bool reference) -> Tensor")
_library.define(
    "find_slots(Tensor topk_ids, Tensor slot_map, Tensor(a!) loads, int rank) -> Tensor"
)
_library.define("map_ids(Tensor topk_ids, Tensor expert_map) -> Tensor")
map_ids = torch.ops.moeq.map_ids.default
find_slots = torch.ops.moeq.find_slots.default
experts = torch.ops.moeq.experts.default
linear = torch.ops.moeq.linear.default


@cache
def layer_of(layout: str) -> _core.Layer:
    return _core.Layer(layout)


def needs_dispatcher(tensors: tuple[torch.Tensor, ...]) -> bool:
    """Whether something traces, transforms or stands in for these tensors.

    If not, the dispatcher would only call `run`, at a cost of several microseconds. It also applies
    a pending negation, which DLPack cannot describe.
    """
    if torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or tensor.is_meta or tensor.is_neg():
            return True
    return bool(
        torch.overrides.has_torch_function(tensors)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )


def refuse_tracing() -> None:
    """Such a trace would hold the allocation of the output, and nothing else."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        raise _core.Error("found torch.jit.trace, expected torch.export or torch.compile")


def run(
    x: torch.Tensor,
    topk_ids: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    blocks: torch.Tensor,
    addresses: torch.Tensor | None,
    layout: str,
    reference: bool,
    stage_limit: int = _ALL_STAGES,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    without_terms: bool = False,
) -> torch.Tensor:
    refuse_tracing()
    if reference and blocks.is_cuda and x.device == blocks.device:
        optional = topk_ids, topk_weights, addresses
        ids, weights, table = (None if t is None else t.cpu() for t in optional)
        return run(x.cpu(), ids, weights, blocks.cpu(), table, layout, True).to(x.device)

    follow_thread_setting()
    layer, x = layer_of(layout), x.contiguous()
    # Parsing sizes takes PyTorch longer than allocating.
    if out is not None:
        y = out
    else:
        y = _empty_output(x, layer) if topk_ids is None else torch.empty_like(x)
    layer.forward(
        x,
        None if topk_ids is None else topk_ids.contiguous(),
        None if topk_weights is None else topk_weights.contiguous(),
        y,
        blocks.contiguous(),
        addresses,
        # PyTorch's allocator hands every layer on a stream the same workspace, under capture too.
        blocks.new_empty if workspace is None else lambda _: workspace,
        reference,
        stage_limit,
        without_terms,
    )
    return y


def _empty_output(x: torch.Tensor, layer: _core.Layer) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], layer.outputs)


def run_linear(x: torch.Tensor, blocks: torch.Tensor, layout: str, reference: bool) -> torch.Tensor:
    return run(x, None, None, blocks, None, layout, reference)


def run_map_ids(topk_ids: torch.Tensor, expert_map: torch.Tensor) -> torch.Tensor:
    local_ids = _empty_local_ids(topk_ids, expert_map)
    follow_thread_setting()
    _core.find_places(expert_map.contiguous(), topk_ids.contiguous(), local_ids)
    return local_ids


def _empty_local_ids(topk_ids: torch.Tensor, expert_map: torch.Tensor) -> torch.Tensor:
    return expert_map.new_empty(topk_ids.shape, dtype=torch.int32)


def run_find_slots(
    topk_ids: torch.Tensor, slot_map: torch.Tensor, loads: torch.Tensor, rank: int
) -> torch.Tensor:
    slot_ids = _empty_slot_ids(topk_ids, slot_map, loads, rank)
    follow_thread_setting()
    _core.find_own_slots(slot_map, loads, rank, topk_ids.contiguous(), slot_ids)
    return slot_ids


def _empty_slot_ids(
    topk_ids: torch.Tensor, slot_map: torch.Tensor, loads: torch.Tensor, rank: int
) -> torch.Tensor:
    return slot_map.new_empty(topk_ids.shape)


@torch.compiler.disable
def run_for_autograd(operator: Any, keys: Any, *arguments: Any) -> torch.Tensor:
    """Each of several nested transforms comes here in turn, and only then shows its tangents."""

    def run_below(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    return without_derivatives(run_below, *arguments)


_library.impl("experts", partial(run_for_autograd, experts), "Autograd", with_keyset=True)
_library.impl("linear", partial(run_for_autograd, linear), "Autograd", with_keyset=True)

torch.library.register_fake("moeq::find_slots", _empty_slot_ids, lib=_library)
torch.library.register_fake("moeq::map_ids", _empty_local_ids, lib=_library)

for _device in ("CPU", "CUDA"):
    _library.impl("map_ids", run_map_ids, _device)
    _library.impl("find_slots", run_find_slots, _device)
    _library.impl("experts", run, _device)
    _library.impl("linear", run_linear, _device)


@torch.library.register_fake("moeq::experts", lib=_library)
def _experts_shape(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    blocks: torch.Tensor,
    addresses: torch.Tensor,
    layout: str,
    reference: bool,
) -> torch.Tensor:
    return _empty_output(x, layer_of(layout))


@torch.library.register_fake("moeq::linear", lib=_library)
def _linear_shape(
    x: torch.Tensor, blocks: torch.Tensor, layout: str, reference: bool
) -> torch.Tensor:
    return _empty_output(x, layer_of(layout))
