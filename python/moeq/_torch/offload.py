"""Deciding whether a model's experts need a cache, and filling the host's memory for one."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from moeq import _core
from moeq._sizes import parse_size, size_text
from moeq._torch import ops
from moeq._torch.cached import CachedExperts, behind_cache
from moeq._torch.devices import follow_thread_setting

_MIB = 2**20
_LEAST_FOR_RUNNING = 512 * _MIB  # With less beside its weights, a model does not count as fitting.


def free_bytes(device: torch.device) -> int | None:
    """What PyTorch keeps for later counts as free. None for the CPU, which needs no cache."""
    if device.type != "cuda":
        return None
    kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + kept


def pinnable_bytes() -> int:
    """Pinned pages are never swapped, so asking for too many would get the process killed."""
    info = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/meminfo").read_text()))
    available = 1024 * int(info["MemAvailable"])
    of_container = Path("/sys/fs/cgroup/memory.max")
    if of_container.exists() and (limit := of_container.read_text().strip()) != "max":
        available = min(available, int(limit))
    return available * 9 // 10


def _read_to_host(
    sources: Sequence[_core.LayerSource], device: torch.device, most: int
) -> _core.HostExperts:
    layouts = [source.layout for source in sources]
    total = sum(ops.layer_of(layout).bytes for layout in layouts)
    follow_thread_setting()
    if total <= most and (host := _core.HostExperts.pinned(layouts, device.index)):
        for index, source in enumerate(sources):
            source.read_into(host.blocks(index))
        return host
    reason = (
        "the system refuses to pin them"
        if total <= most
        else f"{size_text(most)} of memory are free"
    )
    warnings.warn(
        f"{size_text(total)} of experts stay in their files, since {reason}. Each miss is read "
        "from there first, which is several times slower, and far slower from a disk or from a "
        "checkpoint that is not packed",
        stacklevel=1,
    )
    return _core.HostExperts.in_files([*sources], device.index)


@dataclass(frozen=True)
class Offload:
    gpu_memory: int | None = None  # For all weights.
    cpu_assist: bool = False

    @classmethod
    def parse(cls, gpu_memory: str | int | None, cpu_assist: bool) -> Self:
        if not isinstance(cpu_assist, bool):
            raise _core.Error(f"cpu_assist: found {cpu_assist!r}, expected true or false")
        try:
            return cls(None if gpu_memory is None else parse_size(gpu_memory), cpu_assist)
        except _core.Error as error:
            raise _core.Error(f"gpu_memory: {error}") from None

    def refuse(self, found: str) -> None:
        """For a model whose experts can have no cache."""
        if self != Offload():
            name = "cpu_assist" if self.gpu_memory is None else "gpu_memory"
            raise _core.Error(
                f"{name}: found it with {found}, expected it on moeq's kernels for one GPU"
            )

    def cache_bytes(
        self, layouts: Sequence[str], top_k: int, dense: int, usable: int, reserve: int
    ) -> int | None:
        """None if all experts fit. `usable` is what the GPU has for all weights, and `reserve` what
        to leave of that for the KV cache and the activations, unless the user has said."""
        layers = [ops.layer_of(layout) for layout in layouts]
        total = dense + sum(layer.bytes for layer in layers)
        least = min(total, dense + top_k * max(layer.largest_block_bytes for layer in layers))
        budget = self.gpu_memory
        if budget is None:
            if total + _LEAST_FOR_RUNNING <= usable:
                return None
            budget = min(max(usable - reserve, least), usable)
        found = f"gpu_memory: found {size_text(budget)}"
        if budget < least:
            raise _core.Error(
                f"{found}{' free' if self.gpu_memory is None else ''}, expected at least "
                f"{math.ceil(least / _MIB)}MiB, for {size_text(dense)} of dense weights "
                f"and {top_k} experts"
            )
        if min(budget, total) > usable:
            raise _core.Error(f"{found}, expected at most the {size_text(usable)} that are free")
        if budget >= total:
            return None
        if self.gpu_memory is None:
            warnings.warn(
                f"the weights take {size_text(total)} and the GPU has {size_text(usable)} free, so "
                f"the experts stay on the host, behind a cache of {size_text(budget - dense)}",
                stacklevel=1,
            )
        return budget - dense

    def read(
        self, sources: Sequence[_core.LayerSource], size: int, device: torch.device, pinnable: int
    ) -> list[CachedExperts]:
        """The sources are in the order in which the layers run."""
        host = _read_to_host(sources, device, pinnable)
        torch.cuda.empty_cache()  # The core allocates the cache.
        misses = _core.Misses.SHARED if self.cpu_assist else _core.Misses.FETCHED
        return behind_cache([source.layout for source in sources], host, size, misses, device)
