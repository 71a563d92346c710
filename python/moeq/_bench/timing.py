"""Timing calls, and the roofline of the machine."""

import mmap
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import torch

from moeq import _core

Call = Callable[[], torch.Tensor]

_REPLAYS = 9


@dataclass(frozen=True)
class Timing:
    microseconds: float
    output: torch.Tensor  # Of the last call, as the timed runs left it.


def time_calls(calls: Sequence[Call], device: torch.device) -> Timing:
    """The median time per call, over runs of all of them. On a GPU they are one CUDA graph."""
    calls[0]()
    if device.type == "cpu":
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            output = [call() for call in calls][-1]
            seconds.append(time.perf_counter() - start)
        return Timing(1e6 * statistics.median(seconds) / len(calls), output)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            for call in calls:
                output = call()
        finally:
            graph.capture_end()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
        for event in events:
            graph.replay()
            event.record()
    torch.cuda.synchronize(device)
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in pairwise(events))
    # A card at its power limit stays slow for a while, which the next measurement would pay for.
    time.sleep(_REPLAYS * milliseconds / 1e3)
    return Timing(1e3 * milliseconds / len(calls), output)


def release_cached_memory() -> None:
    """A capture cannot take back what earlier graphs have left in the allocator's cache."""
    torch.cuda.empty_cache()
    # After memory is freed, an H200 reads a tenth slower for 2.4 ms per GB.
    time.sleep(0.1)


def empty_bytes(count: int, device: torch.device) -> torch.Tensor:
    """On the CPU in huge pages, which the loader asks for too."""
    if device.type != "cpu":
        return torch.empty(count, dtype=torch.uint8, device=device)
    memory = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def as_loaded(vector: torch.Tensor) -> torch.Tensor:
    if vector.device.type != "cpu":
        return vector
    return empty_bytes(vector.nbytes, vector.device).view(vector.dtype).copy_(vector)


def read_call(device: torch.device) -> tuple[Call, int]:
    """A call that only reads memory, and how many bytes."""
    data = as_loaded(torch.rand(2**30 if device.type == "cuda" else 2**27, device=device))
    return data.sum, data.nbytes


def _bare_rate(device: torch.device, is_int8: bool) -> float | None:
    """Of a loop of mma.sync, for a family whose instructions are not those of PyTorch's GEMMs."""

    def run() -> int:
        stream = torch.cuda.current_stream(device).cuda_stream
        return _core.run_bare_products(is_int8, device.index, stream)

    if not (operations := run()):
        return None
    return operations / time_calls([lambda: torch.tensor(run())], device).microseconds


@dataclass(frozen=True)
class Roofline:
    """Per microsecond. PyTorch has no GEMM that bounds the CPU's integer kernels."""

    bytes: float
    operations_8_bit: float | None = None
    operations_16_bit: float | None = None
    family: str | None = None  # Of the GPU's kernels.
    is_bare: bool = False  # Whether the rates are those of int8 and fp16 mma.sync.

    @staticmethod
    def measure(device: torch.device) -> "Roofline":
        read, size = read_call(device)
        bandwidth = size / time_calls([read], device).microseconds
        if device.type == "cpu":
            return Roofline(bandwidth)
        family = _core.gpu_family(device.index)
        if int8_rate := _bare_rate(device, True):
            return Roofline(bandwidth, int8_rate, _bare_rate(device, False), family, is_bare=True)

        size = 8192
        a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device=device)
        a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        one = torch.ones((), device=device)

        def rate(product: Call) -> float:
            return 2 * size**3 / time_calls([product], device).microseconds

        return Roofline(
            bandwidth,
            rate(
                lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=a.dtype, use_fast_accum=True)
            ),
            rate(lambda: a @ b.T),
            family,
        )

    def microseconds(self, size: float, operations: int, activations: _core.Activations) -> float:
        takes_fp8 = activations == _core.Activations.FP8 and not self.is_bare
        eight_bit = takes_fp8 or activations == _core.Activations.INT8
        rate = self.operations_8_bit if eight_bit else self.operations_16_bit
        return max(size / self.bytes, operations / rate if rate else 0)
