"""Times each rank's share of a layer under Zipf routing, before and after balancing.

python benchmarks/balancing.py SCRATCH_FOLDER [--device cuda] [--model qwen3-30b] [--tokens 1024]

The ranks are played in turn on one device, so the time to sum their outputs is not included.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import moeq
import torch
from float_checkpoint import write_float_checkpoint
from loading import quantize
from moeq._bench.timing import time_calls
from moeq._bench.workloads import Batch, Workload
from moeq._torch.devices import check_device, default_device

Inputs = tuple[torch.Tensor, ...]


def time_ranks(ranks: list[torch.nn.Module], inputs: Inputs, expected: torch.Tensor) -> list[float]:
    """Microseconds for each."""
    # A GPU's cache would hold one rank's weights from call to call; the time to clear it comes off.
    device = expected.device
    clear = torch.empty(2**25 if device.type == "cuda" else 1, device=device).fill_(1).sum
    clearing = time_calls([clear] * 4, device).microseconds
    timings = [time_calls([clear, partial(rank, *inputs)] * 4, device) for rank in ranks]
    total = torch.stack([timing.output for timing in timings]).float().sum(dim=0)
    error = ((total - expected).norm(dim=1) / expected.norm(dim=1)).max()
    if not error < 2**-7:
        raise moeq.Error(f"found a row {error:.1%} from the whole layer's, expected only rounding")
    return [2 * timing.microseconds - clearing for timing in timings]


def run(
    packed: Path, workload: Workload, tokens: int, count: int, device: torch.device
) -> dict[str, list[float]]:
    batch = Batch.random(workload, 2 * tokens, "zipf", device)
    # The plan is made from other tokens than those that are timed.
    seen, timed = zip(*(tensor.chunk(2) for tensor in (batch.x, *batch.choices[0])), strict=True)
    expected = moeq.load_experts(packed, 0, device)(*timed).float()
    results = {}
    fewest = -(-workload.experts // count)
    for slots in (fewest, fewest + 2):
        parallel = partial(moeq.ExpertParallel, exchange="none", ranks=count, slots_per_rank=slots)
        ranks: list[torch.nn.Module] = [
            moeq.load_experts(packed, 0, device, parallel=parallel(rank=rank))
            for rank in range(count)
        ]
        if slots == fewest:
            results[f"{slots} slots, as loaded"] = time_ranks(ranks, timed, expected)
        for rank in ranks:
            rank.get_buffer("loads").zero_()
            rank(*seen)
            moved = moeq.rebalance(rank).moved
        results[f"{slots} slots, after {moved} moves"] = time_ranks(ranks, timed, expected)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--model", type=Workload.parse, default="qwen3-30b")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 8192])
    options = parser.parse_args()
    device = check_device(options.device or default_device())
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        source = write_float_checkpoint(Path(scratch, "bf16"), options.model, 1)
        packed = quantize(source, Path(scratch, "packed"), "moeq")
        print("| Tokens | Placement | Fastest rank, us | Mean | Slowest |\n|---|---|---|---|---|")
        for tokens in options.tokens:
            for name, times in run(packed, options.model, tokens, options.ranks, device).items():
                figures = (min(times), statistics.fmean(times), max(times))
                print(f"| {tokens} | {name} | {' | '.join(f'{time:.0f}' for time in figures)} |")


if __name__ == "__main__":
    main()
