"""The experts that a decoding model takes, step by step, and what an LRU cache would miss."""

from collections import OrderedDict
from dataclasses import dataclass
from importlib.resources import files

import torch
from safetensors.torch import load

from moeq._bench.workloads import Workload

_GRANITE_EXPERTS = 32


@dataclass(frozen=True)
class Routing:
    name: str
    layers: list[int]  # Of each call of a step.
    ids: torch.Tensor  # [steps, calls, top k], on the CPU.

    @staticmethod
    def named(name: str, workload: Workload, layers: int, steps: int) -> "Routing":
        if name == "granite":
            return _granite(workload, layers, steps)
        generator = torch.Generator().manual_seed(0)
        times = torch.empty(steps, layers, workload.experts).exponential_(generator=generator)
        if name == "zipf":
            times *= 1 + torch.rand(times.shape[1:], generator=generator).argsort()
        return Routing(name, [*range(layers)], times.topk(workload.top_k, largest=False).indices)

    def lru_misses(self, rooms: int, first_step: int) -> float:
        """For each step from that one on. A call looks all its experts up before it adds any."""
        cache: OrderedDict[tuple[int, int], None] = OrderedDict()
        misses = 0
        for step, calls in enumerate(self.ids.tolist()):
            for layer, ids in zip(self.layers, calls, strict=True):
                misses += (step >= first_step) * sum((layer, e) not in cache for e in ids)
                for expert in ids:
                    cache[layer, expert] = None
                    cache.move_to_end((layer, expert))
                while len(cache) > rooms:
                    cache.popitem(last=False)
        return misses / (len(self.ids) - first_step)


def _granite(workload: Workload, layers: int, steps: int) -> Routing:
    """Granite 3.1 1B's, as benchmarks/record_routing.py saved it. It has 32 experts in a layer, so
    a larger layer stands for several of them, each at another place of the text."""
    recorded = load(files("moeq._bench").joinpath("granite_routing.safetensors").read_bytes())[
        "ids"
    ]
    parts = workload.experts // _GRANITE_EXPERTS
    calls = [(layer, part) for part in range(parts) for layer in range(layers)]
    texts = recorded.long().chunk(parts)
    ids = [
        texts[part][:steps, layer % recorded.shape[1]] + _GRANITE_EXPERTS * part
        for layer, part in calls
    ]
    return Routing("granite", [layer for layer, _ in calls], torch.stack(ids, dim=1))
