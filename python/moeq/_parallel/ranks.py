"""The processes that share the experts, and how they stay in step."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.distributed as dist

from moeq import _core
from moeq._parallel import saved

_EXCHANGES = ("all_reduce", "all_to_all", "none")
_FAILED = "!"

Result = TypeVar("Result")
Slots = list[int]  # The expert of every slot, rank by rank.


class Start(NamedTuple):
    """What a layer begins with on this rank."""

    slots: Slots
    loads: list[int] | int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class ExpertParallel:
    """How experts are spread over ranks.

    With the exchange "all_reduce" every rank has the same tokens, and with "all_to_all" its own.
    With "none" nothing is sent: a call gives the share of `rank` of `ranks`, for the caller to sum.
    """

    exchange: str = "all_reduce"
    slots_per_rank: int | None = None
    placement: Any = None
    nodes: int = 1
    groups: int = 1
    process_group: Any = None
    rank: int | None = None
    ranks: int | None = None


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def require_count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
        raise _core.Error(f"{name}: found {value!r}, expected an integer from {least} on")
    return value


def _find_rank(options: ExpertParallel) -> tuple[int, int]:
    if options.exchange == "none":
        if options.process_group is not None:
            raise _core.Error("process_group: found one, expected none with the exchange 'none'")
        rank, count = (
            require_count("rank", options.rank, 0),
            require_count("ranks", options.ranks, 1),
        )
        if rank >= count:
            raise _core.Error(f"rank: found {rank}, expected 0 to {count - 1}")
        return rank, count
    if options.rank is not None or options.ranks is not None:
        raise _core.Error("rank and ranks: expected them only with the exchange 'none'")
    if not dist.is_available() or not dist.is_initialized():
        raise _core.Error(
            "parallel: found no process group, expected torch.distributed.init_process_group first"
        )
    rank = dist.get_rank(options.process_group)
    if rank < 0:
        raise _core.Error("process_group: found one without this process, expected it as a member")
    return rank, dist.get_world_size(options.process_group)


class Ranks:
    def __init__(self, options: ExpertParallel) -> None:
        if not isinstance(options, ExpertParallel):
            raise _core.Error(f"parallel: found {options!r}, expected a moeq.ExpertParallel")
        if options.exchange not in _EXCHANGES:
            raise _core.Error(
                f"exchange: found {options.exchange!r}, expected {' or '.join(_EXCHANGES)}"
            )
        self._options = options
        self.exchange, self.group = options.exchange, options.process_group
        self.rank, self.count = _find_rank(options)
        # Gloo brings a GPU's tensors to the host, and so waits for it in any case.
        self.waits_for_gpu = self.exchange != "none" and dist.get_backend(self.group) == "gloo"
        self.are_tokens_compared = False  # While a model runs that has done so for its layers.
        # While a model runs: whether each token is padding.
        self.padding: torch.Tensor | None = None
        self.filler: int | None = None  # The token of sequences that `generate` has ended.
        self.nodes = require_count("nodes", options.nodes, 1)
        self.groups = require_count("groups", options.groups, 1)
        if self.count % self.nodes:
            raise _core.Error(
                f"nodes: found {self.nodes}, expected a divisor of the {self.count} ranks"
            )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def own(self, slots: Slots) -> Slots:
        per_rank = len(slots) // self.count
        return slots[self.rank * per_rank : (self.rank + 1) * per_rank]

    def plan(self, loads: list[list[float]], per_rank: int, current: list[Slots]) -> list[Slots]:
        return _core.plan_placement(loads, self.count, per_rank, self.nodes, self.groups, current)

    def first_placements(self, layers: int, experts: int) -> list[Start]:
        per_rank = self._options.slots_per_rank
        if per_rank is not None:
            require_count("slots_per_rank", per_rank, 1)
        if self._options.placement is not None:
            return self.starts(self._options.placement, layers, experts, per_rank)
        [slots] = self.plan([[1.0] * experts], per_rank or -(-experts // self.count), [])
        return [Start(slots)] * layers

    def starts(
        self, placement: Any, layers: int, experts: int, per_rank: int | None
    ) -> list[Start]:
        """From a table of ids, or from a saved file."""
        if not isinstance(placement, str | os.PathLike):
            return [*map(Start, self._parse_placement(placement, layers, per_rank))]
        ids, loads = saved.read(Path(placement), layers, experts)
        if ids.shape[1:] == (self.count, per_rank or ids.shape[2]):
            slots = self._parse_placement(ids, layers, per_rank)
        else:
            slots = self.plan(loads.double().tolist(), per_rank or -(-experts // self.count), [])
        # Ranks with tokens of their own add their counters up.
        has_loads = self.exchange != "all_to_all" or self.rank == 0
        return [*map(Start, slots, (loads * has_loads).tolist())]

    def _parse_placement(self, placement: Any, layers: int, per_rank: int | None) -> list[Slots]:
        expected = f"[{layers}, {self.count}, {per_rank or 'slots'}], or without the first axis"
        try:
            ids = torch.as_tensor(placement, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise _core.Error(f"placement: {error}; expected expert ids of {expected}") from None
        if (
            ids.dtype not in (torch.int32, torch.int64)
            or ids.shape[:-1] not in ((self.count,), (layers, self.count))
            or ids.shape[-1] != (per_rank or ids.shape[-1])
        ):
            raise _core.Error(
                f"placement: found {ids.dtype} of the shape {[*ids.shape]}, "
                f"expected int32 or int64 of {expected}"
            )
        if (ids.abs() >= 2**31).any():
            raise _core.Error(f"placement: found {int(ids.abs().max())}, expected expert ids")
        slots: list[Slots] = ids.expand(layers, -1, -1).flatten(1).tolist()
        return slots

    def together(
        self,
        device: torch.device,
        work: Callable[[], Result],
        describe: Callable[[Result], str] = lambda result: "",
    ) -> Result:
        """Runs local work on every rank. All raise if it fails on one, or if they describe its
        results differently. So no rank waits for one that gave up, or goes on by itself.
        """
        if self.exchange == "none":
            return work()
        try:
            result = work()
            description = describe(result)
        except Exception as error:
            self._gather(device, f"{_FAILED}{str(error) or type(error).__name__}")
            raise
        reports = self._gather(device, description)
        for rank, report in enumerate(reports):
            if report.startswith(_FAILED):
                raise _core.Error(f"rank {rank} failed: {report.removeprefix(_FAILED)}")
        for rank, report in enumerate(reports):
            if report != reports[0]:
                raise _core.Error(f"rank {rank}: found {report}, expected rank 0's {reports[0]}")
        return result

    def _gather(self, device: torch.device, report: str) -> list[str]:
        reports = [""] * self.count
        # NCCL takes the current GPU.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            dist.all_gather_object(reports, report, self.group)
        return reports

    def all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """`sent` and `received` are the numbers of rows for and from each rank."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows, received, sent, group=self.group)
        return result
