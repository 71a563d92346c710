"""Times what an eager call costs the host, which sets the pace of eager decoding."""

import statistics
import time
from functools import partial

import torch

from moeq._bench.dense import quantize_linear
from moeq._bench.experts import QuantizedLayer
from moeq._bench.timing import Call
from moeq._bench.workloads import Batch, Workload

_WORKLOAD = Workload("tiny", hidden=256, size=128, experts=8, top_k=2)
_CALLS = 50  # Their kernels fit into the GPU's queue, so no call waits for the GPU.
_ROUNDS = 21


def _time_round(call: Call, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    seconds = time.perf_counter() - start
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return 1e6 * seconds / _CALLS


def host_times(device: torch.device) -> dict[str, float]:
    """Microseconds per call with one token. On the CPU they include the arithmetic."""
    batch = Batch.random(_WORKLOAD, 1, "uniform", device)
    x, choice = batch.x, batch.choices[0]
    experts = QuantizedLayer(_WORKLOAD, "w4afp8", device).experts
    plain = torch.nn.Linear(x.shape[1], x.shape[1], bias=False, dtype=x.dtype)
    linear = quantize_linear(plain.weight.detach()).to(device)
    # A tensor of another type sends the same module through the registered operator.
    other_x = torch.nn.Parameter(x, requires_grad=False)
    calls: dict[str, Call] = {
        "experts": partial(experts, x, *choice),
        "experts by the operator": partial(experts, other_x, *choice),
        "linear": partial(linear, x),
        "linear by the operator": partial(linear, other_x),
        "PyTorch's nn.Linear": partial(plain.to(device), x),
    }
    # In turns, so that a busy moment of the machine is spread over all.
    rounds = [[_time_round(call, device) for call in calls.values()] for _ in range(_ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))
