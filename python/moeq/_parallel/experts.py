"""One rank's share of a layer's experts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist

from moeq import _core
from moeq._parallel.digests import require_same
from moeq._parallel.ranks import Ranks, Slots, Start, digest
from moeq._sources import QuantizationRequest
from moeq._torch import ops
from moeq._torch.derivatives import without_derivatives
from moeq._torch.devices import check_device, follow_thread_setting, wait_for
from moeq._torch.modules import Experts, placed_in, routed_inputs

_Function = Callable[..., torch.Tensor]
_outside_graphs: Callable[[_Function], _Function] = torch.compiler.disable


@dataclass
class Origin:
    """The open checkpoint, from which experts can be read again. Copies of a module share it."""

    layer: int
    source: _core.LayerSource

    def __deepcopy__(self, memo: object) -> Self:
        return self


class ParallelExperts(Experts):
    """`blocks` hold this rank's experts, and `_addresses` has a row for each of its slots.

    No buffer is ever replaced, so a graph of a call stays valid.

    `loads` counts how often each expert was chosen, since the last rebalance.
    """

    loads: torch.Tensor
    _slot_map: torch.Tensor
    _slots: torch.Tensor

    def __init__(
        self,
        layer: int,
        source: _core.LayerSource,
        start: Start,
        ranks: Ranks,
        device: torch.device,
        reference: bool,
    ) -> None:
        self._origin, self._ranks, self._start = Origin(layer, source), ranks, start
        slots = start.slots
        self._num_experts = ops.layer_of(source.layout).experts
        self._map_of(slots)  # Refuses a bad placement before any memory is taken.
        layout = _core.layout_of_slots(source, len(slots) // ranks.count, ranks.count)
        self._first_addresses = _core.assign_rooms(source, [], [], ranks.own(slots))
        super().__init__(layout, device, reference)
        self._last_call: tuple[torch.dtype, int]  # The dtype of x, and the top k.

    @property
    def num_experts(self) -> int:
        return self._num_experts

    @property
    def placement(self) -> torch.Tensor:
        """A copy of the expert ids of [ranks, slots_per_rank]."""
        return self._slots.to("cpu", copy=True).view(self._ranks.count, -1)

    def forward(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
        expert_map: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """As for the whole layer. Every rank must make the call, even with no tokens."""
        ranks = self._ranks
        if expert_map is not None:
            raise _core.Error("expert_map: expected none, since the placement is this layer's own")
        if ranks.exchange == "all_to_all":
            if workspace is not None:
                raise _core.Error("workspace: expected none, since its size depends on other ranks")
            y = self._all_to_all(*routed_inputs(x, topk_ids, topk_weights))
            self._uncount_padding(topk_ids)
            return placed_in(out, y)
        if ranks.exchange == "all_reduce" and not ranks.are_tokens_compared:
            require_same(ranks, [x, topk_ids, topk_weights], self.loads, ranks.waits_for_gpu)
        tensors: tuple[Any, Any, Any] = (
            topk_ids,
            self._buffers["_slot_map"],
            self._buffers["loads"],
        )
        find = ops.find_slots if ops.needs_dispatcher(tensors) else ops.run_find_slots
        y = super().forward(
            x, find(*tensors, ranks.rank), topk_weights, out=out, workspace=workspace
        )
        self._uncount_padding(topk_ids)
        if ranks.exchange == "all_reduce":
            dist.all_reduce(y.detach() if y.requires_grad else y, group=ranks.group)
        return y

    def extra_repr(self) -> str:
        ranks = self._ranks
        return f"{super().extra_repr()}, rank {ranks.rank} of {ranks.count}, {ranks.exchange}"

    def _uncount_padding(self, topk_ids: torch.Tensor) -> None:
        """Padding tokens are all alike, so they would make a few experts look hot."""
        padding = self._ranks.padding
        if padding is not None and len(padding) == len(topk_ids):
            is_counted = padding[:, None] & (topk_ids >= 0) & (topk_ids < self._num_experts)
            ids = topk_ids.where(is_counted, 0).flatten()
            self.loads.index_add_(0, ids, is_counted.flatten().long(), alpha=-1)

    @_outside_graphs
    def _all_to_all(self, *inputs: torch.Tensor) -> torch.Tensor:
        y = without_derivatives(lambda *inputs: self._exchange(*inputs, is_idle=False)[0], *inputs)
        self._last_call = y.dtype, inputs[1].shape[1]
        return y

    def _serve(self) -> bool:
        """A call without tokens, for the other ranks' sake. Tells whether one was still at work."""
        dtype, top_k = self._last_call
        x = self.blocks.new_empty(0, self.hidden_size, dtype=dtype)
        ids = self.loads.new_empty(0, top_k)
        return self._exchange(x, ids, ids.float(), is_idle=True)[1]

    def _exchange(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, *, is_idle: bool
    ) -> tuple[torch.Tensor, bool]:
        """The output, and whether any rank is not idle."""
        blocks, layout, reference = self.blocks, self._layout, self._reference
        follow_thread_setting()
        if blocks.is_cuda and torch.cuda.is_current_stream_capturing():
            raise _core.Error(
                "found a CUDA graph being captured, expected none: all_to_all waits for its counts"
            )
        ranks = self._ranks
        x, ids, weights = (t.resolve_neg().contiguous() for t in (x, topk_ids, topk_weights))
        dispatch = _core.Dispatch(ops.layer_of(layout), self._slot_map, self.loads, x, ids, weights)
        scratch = ids.new_empty(2, *ids.shape, dtype=torch.int32)
        counts = self.loads.new_zeros(ranks.count)
        dispatch.route(ranks.rank, scratch, counts)
        sent, received, any_works = self._trade_counts(counts, is_idle, dispatch.signature)

        ends, messages = counts.cumsum(0), blocks.new_empty(sum(sent), dispatch.message_bytes)
        dispatch.write(ends, messages)
        messages = ranks.all_to_all(messages, sent, received)
        rows = x.new_empty(len(messages), x.shape[1])
        slot_ids = scratch.new_empty(len(messages), ids.shape[1])
        row_weights = torch.empty_like(slot_ids, dtype=torch.float32)
        dispatch.read(messages, rows, slot_ids, row_weights)

        replies = ops.run(rows, slot_ids, row_weights, blocks, self._addresses, layout, reference)
        y = torch.empty_like(x)
        dispatch.sum(ranks.all_to_all(replies, received, sent), y)
        return y, any_works

    def _trade_counts(
        self, counts: torch.Tensor, is_idle: bool, signature: list[int]
    ) -> tuple[list[int], list[int], bool]:
        """The numbers of messages for and from each rank, and whether any rank is not idle.

        This waits for the device.
        """
        one_each = [1] * len(counts)
        facts = counts.new_tensor([int(is_idle), *signature]).expand(len(counts), -1)
        headers = self._ranks.all_to_all(torch.column_stack([counts, facts]), one_each, one_each)
        theirs = headers.tolist()
        for rank, (_, _, *found) in enumerate(theirs):
            if found != signature:
                raise _core.Error(
                    f"rank {rank}: found {_core.Dispatch.describe(found)}, "
                    f"expected this rank's {_core.Dispatch.describe(signature)}"
                )
        return counts.tolist(), [row[0] for row in theirs], not all(row[1] for row in theirs)

    def _renew_addresses(self) -> None:
        """Here they change with the placement, and so are moved like any other buffer."""
        if "_addresses" not in self._buffers:
            super()._renew_addresses()

    def _map_of(self, slots: Slots) -> list[int]:
        try:
            return _core.make_slot_map(self._origin.source, slots, self._ranks.count)
        except _core.Error as error:
            raise _core.Error(f"layer {self._origin.layer}: {error}") from None

    def _tables_of(self, slots: Slots) -> list[torch.Tensor]:
        """The contents of `_slots` and `_slot_map`."""
        device = self.blocks.device
        slot_map = torch.tensor(self._map_of(slots), dtype=torch.int32, device=device)
        return [torch.tensor(slots, device=device), slot_map.view(-1, 1 + self._ranks.count)]

    def _read(self, source: _core.LayerSource) -> Self:
        check_device(self.blocks.device)
        wait_for(self.blocks)
        follow_thread_setting()
        offsets = [offset for offset, _ in self._first_addresses]
        source.read_experts(self._ranks.own(self._start.slots), offsets, self.blocks)
        self.register_buffer("blocks", self.blocks)
        slots, slot_map = self._tables_of(self._start.slots)
        addresses = slots.new_tensor(self._first_addresses)
        self.register_buffer("_addresses", addresses, persistent=False)
        self.register_buffer("_slots", slots, persistent=False)
        self.register_buffer("_slot_map", slot_map, persistent=False)
        self.register_buffer("loads", slots.new_zeros(len(slot_map)), persistent=False)
        self.loads[:] = slots.new_tensor(self._start.loads)
        return self

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        if f"{prefix}blocks" in state:
            raise _core.Error(
                f"{prefix}blocks: a state dict does not tell which experts these are; "
                "expected them to be loaded with `parallel`, and moved with moeq.rebalance"
            )


def parallel_layers(module: torch.nn.Module) -> list[ParallelExperts]:
    return [child for child in module.modules() if isinstance(child, ParallelExperts)]


def describe_layers(quantization: QuantizationRequest, module: torch.nn.Module) -> str:
    """What all ranks must have in common."""
    layers = parallel_layers(module)
    ranks, kinds = layers[0]._ranks, ops.layer_of(layers[0]._layout).schemes
    layouts = [(layer._origin.layer, layer._origin.source.layout) for layer in layers]
    # The rounding shows neither in the file nor in the layout.
    rounding = quantization.get("rounding") if isinstance(quantization, Mapping) else quantization
    weights = rounding, [_core.fingerprint(layer._origin.source) for layer in layers]
    return (
        f"{ranks.exchange} of {' + '.join(kinds)} from layer {layers[0]._origin.layer} on "
        f"(schemes {digest(layouts)}, weights {digest(weights)}, "
        f"placement {digest([layer._slots.tolist() for layer in layers])})"
    )
