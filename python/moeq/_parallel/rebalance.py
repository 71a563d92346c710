"""Moving experts between ranks, in place."""

import os
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from moeq import _core
from moeq._parallel import saved
from moeq._parallel.experts import ParallelExperts, parallel_layers
from moeq._parallel.ranks import Slots, Start, digest, require_count
from moeq._torch.devices import follow_thread_setting, wait_for


@dataclass(frozen=True)
class Rebalanced:
    placement: torch.Tensor  # [layers, ranks, slots_per_rank]
    loads: torch.Tensor  # [layers, E], over all ranks, as they were before the call.
    moved: int  # Slots of all ranks and layers that got another expert.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the placement and the loads to a file that any `placement` argument takes."""
        saved.save(Path(path), saved.Saved(self.placement, self.loads))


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
        ranks, device = self._ranks, self._layer.blocks.device
        staged, targets, contents = ranks.together(device, lambda: self._prepare(from_file))
        if not from_file:
            self._send(staged)
            ranks.together(device, lambda: wait_for(staged))
        # In one call, so that Ctrl-C cannot come between the blocks and the tables.
        torch._foreach_copy_(targets, contents)

    def _prepare(
        self, from_file: bool
    ) -> tuple[torch.Tensor, list[torch.Tensor], list[torch.Tensor]]:
        """Takes all the memory, before anything is sent.

        Returns the bytes to send followed by those that come in, and what is then copied where.
        """
        layer, ranks = self._layer, self._ranks
        held, wanted = ranks.own(self.current), ranks.own(self._wanted)
        old = layer._addresses.tolist()
        new = _core.assign_rooms(self._source, held, old, wanted)

        def block(experts: Slots, addresses: Any, slot: int) -> torch.Tensor:
            offset = addresses[slot][0]
            return layer.blocks[offset : offset + self._source.block_bytes(experts[slot])]

        outgoing = [] if from_file else self._outgoing()
        sizes = [*map(self._bytes_of, [*outgoing, *self._incoming])]
        staged = layer.blocks.new_empty(sum(sizes))
        pieces = torch.split(staged, sizes)
        for piece, (source, _) in zip(pieces, outgoing, strict=False):
            piece.copy_(block(held, old, source % self._per_rank))
        if from_file and self._incoming:
            wait_for(staged)
            experts = [self._wanted[to] for _, to in self._incoming]
            self._source.read_experts(experts, [0, *accumulate(sizes[:-1])], staged)

        targets = [block(wanted, new, to % self._per_rank) for _, to in self._incoming]
        contents = [*pieces[len(outgoing) :]]
        for slot, expert in enumerate(wanted):
            # It stays in its slot, but gives its room to a larger expert.
            if expert == held[slot] and expert >= 0 and new[slot][0] != old[slot][0]:
                targets.append(block(wanted, new, slot))
                contents.append(block(held, old, slot).clone())
        targets += [layer._addresses, layer._slots, layer._slot_map]
        contents += [layer._addresses.new_tensor(new), *layer._tables_of(self._wanted)]
        return staged, targets, contents

    def _rank_of(self, slot: int) -> int:
        return slot // self._per_rank

    def _bytes_of(self, move: tuple[int, int]) -> int:
        return self._source.block_bytes(self._wanted[move[1]])

    def _outgoing(self) -> list[tuple[int, int]]:
        return [move for move in self.moves if self._rank_of(move[0]) == self._ranks.rank]

    def _send(self, staged: torch.Tensor) -> None:
        sent, received = [0] * self._ranks.count, [0] * self._ranks.count
        for move in self._outgoing():
            sent[self._rank_of(move[1])] += self._bytes_of(move)
        for move in self._incoming:
            received[self._rank_of(move[0])] += self._bytes_of(move)
        outgoing, incoming = staged[: sum(sent)], staged[sum(sent) :]
        dist.all_to_all_single(incoming, outgoing, received, sent, group=self._ranks.group)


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
    module: torch.nn.Module, placement: Any = None, *, from_file: bool = False, min_sample: int = 32
) -> Rebalanced:
    """Moves the experts of a model or a layer, and clears their loads. Every rank calls it.

    Without a `placement`, one is planned from the loads that moves few experts. With fewer than
    `min_sample` choices per expert, nothing moves and the counting goes on. The experts come from
    the ranks that hold them, or `from_file`. If it fails, each layer serves its old or its new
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

    def plan() -> tuple[list[Start], list[_Change]]:
        experts, current = loads.shape[1], [layer._slots.tolist() for layer in layers]
        if placement is not None:
            starts = ranks.starts(placement, len(layers), experts, per_rank)
        elif loads.sum(dim=1).min() < require_count("min_sample", min_sample, 0) * experts:
            starts = [*map(Start, current, [layer.loads.tolist() for layer in layers])]
        else:
            has_empty_slot = any(-1 in slots for slots in current)
            plans = ranks.plan(loads.double().tolist(), per_rank, [] if has_empty_slot else current)
            starts = [*map(Start, plans)]
        return starts, [_Change(a, b.slots) for a, b in zip(layers, starts, strict=True)]

    def describe(planned: tuple[list[Start], list[_Change]]) -> str:
        old, new = [change.current for change in planned[1]], [start.slots for start in planned[0]]
        origin = ", from the file" if from_file else ""
        return f"a move from the placement {digest(old)} to {digest(new)}{origin}"

    starts, changes = ranks.together(device, plan, describe)
    # Buffers that were made in inference mode can be changed only in it.
    with torch.inference_mode():
        for change in changes:
            change.make(from_file)
        for layer, start in zip(layers, starts, strict=True):
            layer.loads[:] = layer.loads.new_tensor(start.loads)
    wanted = torch.tensor([start.slots for start in starts], device="cpu")
    return Rebalanced(
        wanted.view(len(layers), ranks.count, per_rank),
        loads.cpu(),
        sum(len(change.moves) for change in changes),
    )
