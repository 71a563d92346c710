"""Times a stack of layers whose experts lie on the host, beside what the bus and the CPU allow."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from moeq import _core
from moeq._bench.cell import cpu_bound
from moeq._bench.experts import CheckedLayer
from moeq._bench.routings import Routing
from moeq._bench.workloads import Workload
from moeq._torch import offload, ops
from moeq._torch.cached import CachedExperts, behind_cache
from moeq._torch.graphs import capture

ROUTINGS = ["uniform", "zipf", "granite"]
_MODES = {
    "fetch": _core.Misses.FETCHED,
    "assist": _core.Misses.SHARED,
    "fixed": _core.Misses.ON_CPU,
}
_TOTAL_BYTES = 30e9
_WARM_STEPS, _TIMED_STEPS = 48, 16


@dataclass(frozen=True)
class OffloadCell:
    routing: str
    tokens: int
    resident_share: float
    mode: str
    milliseconds: float
    bound_milliseconds: float
    hit_rate: float
    lru_hit_rate: float | None


def layers_to_use(layer_bytes: int, device: torch.device) -> int:
    """As many as pass 30 GB, or on a smaller machine as many as it has room for."""
    on_gpu = 2 * ((offload.free_bytes(device) or 0) - 3 * layer_bytes)
    room = int(min(offload.pinnable_bytes(), on_gpu) // layer_bytes)
    if room < 8:
        raise _core.Error(f"offload: found memory for {max(room, 0)} layers, expected 8")
    return min(room, math.ceil(_TOTAL_BYTES / layer_bytes))


class Stack:
    """Layer n has the resident layer's experts, moved by n places, so no two layers are alike."""

    def __init__(
        self, workload: Workload, scheme: str, layers: int | None, device: torch.device
    ) -> None:
        self._workload, self._device = workload, device
        self._resident = CheckedLayer(workload, scheme, device).experts
        self._layout = self._resident._layout
        if ops.layer_of(self._layout).is_mixed:
            raise _core.Error(f"offload: found {scheme}, expected one scheme")
        blocks = self._resident.blocks.view(workload.experts, -1)
        self.layers = layers or layers_to_use(blocks.nbytes, device)
        self.total_bytes, self._expert_bytes = self.layers * blocks.nbytes, blocks.shape[1]
        host = _core.HostExperts.pinned([self._layout] * self.layers, device.index)
        if host is None:
            raise _core.Error(
                f"offload: found that the system does not pin {self.total_bytes} bytes"
            )
        self._host = host
        for layer in range(self.layers):
            host.blocks(layer).copy_(blocks.roll(-layer, 0).flatten())
        target = blocks.new_empty(blocks.nbytes)
        # In bytes per second.
        uploads = [partial(target.copy_, host.blocks(n)) for n in range(3)]
        self.upload_rate = blocks.nbytes / statistics.median(map(self._seconds, uploads))
        self.cpu_rate = self._cpu_rate()

    def _seconds(self, work: Callable[[], object]) -> float:
        def now() -> float:
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            return time.perf_counter()

        start = now()
        work()
        return now() - start

    def _cpu_rate(self) -> float:
        """Of the CPU's own layer with one token, on all its threads."""
        workload = self._workload
        x, weights = torch.randn(1, workload.hidden).bfloat16(), torch.rand(1, workload.top_k)
        table, routing = (
            self._resident._addresses.cpu(),
            Routing.named("uniform", workload, self.layers, 8),
        )
        calls = [
            partial(
                ops.run, x, ids[None], weights, self._host.blocks(n), table, self._layout, False
            )
            for step in routing.ids
            for n, ids in enumerate(step)
        ]
        return workload.top_k * self._expert_bytes / statistics.median(map(self._seconds, calls))

    def _cached(self, share: float, mode: str) -> list[CachedExperts]:
        layouts, size = [self._layout] * self.layers, int(share * self.total_bytes)
        return behind_cache(layouts, self._host, size, _MODES[mode], self._device)

    def _inputs(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        x = torch.randn(tokens, self._workload.hidden, device=self._device).bfloat16()
        return x, torch.randn(tokens, self._workload.top_k, device=self._device).softmax(dim=1)

    def _decode(
        self,
        modules: list[torch.nn.Module],
        ids: torch.Tensor,
        inputs: tuple[torch.Tensor, ...],
        warmed: Callable[[], None],
    ) -> tuple[float, torch.Tensor]:
        """Seconds for each of the last steps, which are one graph each, and their outputs."""
        (x, weights), now = inputs, ids[0].clone()

        def step() -> torch.Tensor:
            return torch.cat([each(x, now[n : n + 1], weights) for n, each in enumerate(modules)])

        replay = capture(step, self._device) if self._device.type == "cuda" else step
        outputs = x.new_empty(_TIMED_STEPS, len(modules), x.shape[1])

        def run(steps: torch.Tensor) -> None:
            for index, own in enumerate(steps):
                now.copy_(own)
                outputs[index % _TIMED_STEPS] = replay()

        run(ids[:-_TIMED_STEPS])
        warmed()
        return self._seconds(partial(run, ids[-_TIMED_STEPS:])) / _TIMED_STEPS, outputs

    def decoding_cells(self, name: str, shares: list[float]) -> Iterator[OffloadCell]:
        routing = Routing.named(name, self._workload, self.layers, _WARM_STEPS + _TIMED_STEPS)
        ids, inputs, needed = routing.ids.to(self._device), self._inputs(1), routing.ids[0].numel()
        moved = (ids + ids.new_tensor(routing.layers)[:, None]) % self._workload.experts
        resident, expected = self._decode(
            [self._resident] * len(routing.layers), moved, inputs, lambda: None
        )
        for share in shares:
            misses = routing.lru_misses(
                int(share * self.total_bytes) // self._expert_bytes, _WARM_STEPS
            )
            for mode in _MODES:
                layers = self._cached(share, mode)
                hits = _Hits(layers[0])
                # A fixed split has nothing to warm but its threads.
                steps = ids[-_TIMED_STEPS - 2 :] if mode == "fixed" else ids
                seconds, outputs = self._decode(
                    [layers[n] for n in routing.layers], steps, inputs, hits.start
                )
                self._check(f"{mode}, {name} routing", outputs, expected, is_exact=mode == "fetch")
                rate = self.upload_rate + (mode != "fetch") * self.cpu_rate
                bound = max(resident, misses * self._expert_bytes / rate)
                yield OffloadCell(
                    name,
                    1,
                    share,
                    mode,
                    1e3 * seconds,
                    1e3 * bound,
                    hits.rate(),
                    1 - misses / needed,
                )
                del layers, hits

    def prompt_cell(self, tokens: int, share: float) -> OffloadCell:
        experts, (x, weights) = self._workload.experts, self._inputs(tokens)
        ids = torch.randn(tokens, experts, device=self._device).topk(self._workload.top_k).indices
        moved = [(ids + layer) % experts for layer in range(self.layers)]
        layers = self._cached(share, "fetch")
        hits = _Hits(layers[0])
        for layer, own in zip(layers, moved, strict=True):
            self._check(
                f"{tokens} tokens",
                layer(x, ids, weights),
                self._resident(x, own, weights),
                is_exact=True,
            )
        hits.start()
        seconds = self._seconds(lambda: [layer(x, ids, weights).shape for layer in layers])
        resident = self._seconds(lambda: [self._resident(x, own, weights).shape for own in moved])
        bound = max(resident, (1 - share) * self.total_bytes / self.upload_rate)
        return OffloadCell(
            "uniform", tokens, share, "fetch", 1e3 * seconds, 1e3 * bound, hits.rate(), None
        )

    def _check(
        self, name: str, found: torch.Tensor, expected: torch.Tensor, *, is_exact: bool
    ) -> None:
        errors = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
        bound = 0 if is_exact else cpu_bound(self._layout)
        if not (worst := float(errors.max())) <= bound:
            raise _core.Error(
                f"offload, {name}: found a row at a distance of {worst:.3g} from the resident "
                f"layer's, expected at most {bound}"
            )


class _Hits:
    def __init__(self, module: CachedExperts) -> None:
        self._counts = module._cache.counts
        self.start()

    def start(self) -> None:
        self._before = self._counts()

    def rate(self) -> float:
        now = self._counts()
        return 1 - (now.missed - self._before.missed) / (now.needed - self._before.needed)


def offload_cells(stack: Stack, routings: list[str], prompt_tokens: int) -> Iterator[OffloadCell]:
    shares = [0.25, 0.5]
    for routing in routings:
        yield from stack.decoding_cells(routing, shares)
    for share in shares:
        yield stack.prompt_cell(prompt_tokens, share)
