"""Moving experts between ranks, in place."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from moeq import _core, _ops
from moeq._devices import follow_thread_setting, wait_for
from moeq._parallel_experts import ParallelExperts, parallel_layers
from moeq._ranks import Slots, digest


@dataclass(frozen=True)
class Rebalanced:
    placement: torch.Tensor  # [layers, ranks, slots_per_rank]
    loads: torch.Tensor  # [layers, E], over all ranks, as they were before the call.
    moved: int  # Slots of all ranks and layers that got another expert.


class _Change:
    """One layer's way to a new placement. No slot is touched until all blocks are at hand."""

    def __init__(self, layer: ParallelExperts, wanted: Slots) -> None:
        self._layer, self._wanted, self._ranks = layer, wanted, layer._ranks
        self._source = layer._origin.source
        self._per_rank = len(wanted) // self._ranks.count
        layer._map_of(wanted)  # Refuses a bad placement before any layer changes.
        self.current: Slots = layer._slots.tolist()
        self.moves = _core.plan_moves(self.current, wanted, self._ranks.count, self._ranks.nodes)
        self._incoming = [move for move in self.moves if self._rank_of(move[1]) == self._ranks.rank]

    def make(self, from_file: bool) -> None:
        if self.current == self._wanted:
            return
        layer, ranks, device = self._layer, self._ranks, self._layer.blocks.device
        prepare = self._read_incoming if from_file else self._copy_outgoing
        blocks, tables = ranks.together(device, lambda: (prepare(), layer._tables_of(self._wanted)))
        if not from_file:
            blocks = self._send(blocks)
            ranks.together(device, lambda: wait_for(blocks))
        slots = self._rows(layer.blocks, self._per_rank)
        targets = [slots[to % self._per_rank] for _, to in self._incoming]
        # In one call, so that Ctrl-C cannot come between the blocks and the map.
        torch._foreach_copy_([*targets, layer._slots, layer._slot_map], [*blocks, *tables])

    def _rank_of(self, slot: int) -> int:
        return slot // self._per_rank

    def _rows(self, blocks: torch.Tensor, count: int) -> torch.Tensor:
        size = _core.slot_bytes(self._source)
        return blocks[: count * size].view(count, size)

    def _read_incoming(self) -> torch.Tensor:
        experts, blocks = [self._wanted[to] for _, to in self._incoming], self._layer.blocks
        if experts:
            layout = _core.layout_of_slots(self._source, len(experts), 1)
            blocks = blocks.new_empty(_ops.layer_of(layout).bytes)
            wait_for(blocks)
            _core.read_into_slots(self._source, experts, blocks)
        return self._rows(blocks, len(experts))

    def _outgoing(self) -> list[tuple[int, int]]:
        return [move for move in self.moves if self._rank_of(move[0]) == self._ranks.rank]

    def _copy_outgoing(self) -> torch.Tensor:
        """Room for what comes in follows it, so that all memory is taken before sending."""
        slots, outgoing = self._rows(self._layer.blocks, self._per_rank), self._outgoing()
        blocks = slots.new_empty(len(outgoing) + len(self._incoming), slots.shape[1])
        for block, (source, _) in zip(blocks, outgoing, strict=False):
            block.copy_(slots[source % self._per_rank])
        return blocks

    def _send(self, blocks: torch.Tensor) -> torch.Tensor:
        sent, received = [0] * self._ranks.count, [0] * self._ranks.count
        for _, to in self._outgoing():
            sent[self._rank_of(to)] += 1
        for source, _ in self._incoming:
            received[self._rank_of(source)] += 1
        outgoing, incoming = blocks[: sum(sent)], blocks[sum(sent) :]
        dist.all_to_all_single(incoming, outgoing, received, sent, group=self._ranks.group)
        return incoming


def _alike_layers(module: object) -> list[ParallelExperts]:
    layers = parallel_layers(module) if isinstance(module, torch.nn.Module) else []
    if not layers:
        raise _core.Error(
            f"found {type(module).__name__}, expected a module that was loaded with `parallel`"
        )

    def facts(layer: ParallelExperts) -> tuple[object, ...]:
        ranks, sizes = layer._ranks, (layer._slot_map.shape, layer._slots.shape)
        team = ranks.exchange, ranks.group, ranks.rank, ranks.nodes, ranks.groups
        return team, sizes, layer.blocks.device

    if any(facts(layer) != facts(layers[0]) for layer in layers):
        raise _core.Error(
            "found layers with different ranks, slots, numbers of experts or devices; "
            "expected a call for each kind"
        )
    return layers


def rebalance(
    module: torch.nn.Module, placement: Any = None, *, from_file: bool = False
) -> Rebalanced:
    """Moves the experts of a model or a layer, and clears their loads. Every rank calls it.

    Without a `placement`, one is planned from the loads that moves few experts. They come from the
    ranks that hold them, or `from_file`. If it fails, each layer serves its old or its new
    placement, the same on every rank.
    """
    follow_thread_setting()
    layers = _alike_layers(module)
    ranks, device = layers[0]._ranks, layers[0].blocks.device
    per_rank = len(layers[0]._slots) // ranks.count
    from_file = bool(from_file) or ranks.exchange == "none"
    loads = torch.stack([layer.loads for layer in layers])
    if ranks.exchange != "none":
        # Ranks that see the same tokens have all counted them.
        operation = dist.ReduceOp.SUM if ranks.exchange == "all_to_all" else dist.ReduceOp.MAX
        dist.all_reduce(loads, operation, group=ranks.group)

    def plan() -> tuple[list[Slots], list[_Change]]:
        if placement is not None:
            wanted = ranks.parse_placement(placement, len(layers), per_rank)
        else:
            current = [layer._slots.tolist() for layer in layers]
            has_empty_slot = any(-1 in slots for slots in current)
            wanted = ranks.plan(
                loads.double().tolist(), per_rank, [] if has_empty_slot else current
            )
        return wanted, [_Change(*pair) for pair in zip(layers, wanted, strict=True)]

    def describe(planned: tuple[list[Slots], list[_Change]]) -> str:
        way = f"{digest([change.current for change in planned[1]])} to {digest(planned[0])}"
        return f"a move from the placement {way}{', from the file' if from_file else ''}"

    wanted, changes = ranks.together(device, plan, describe)
    # Buffers that were made in inference mode can be changed only in it.
    with torch.inference_mode():
        for change in changes:
            change.make(from_file)
        for layer in layers:
            layer.loads.zero_()
    return Rebalanced(
        torch.tensor(wanted, device="cpu").view(len(layers), ranks.count, per_rank),
        loads.cpu(),
        sum(len(change.moves) for change in changes),
    )
