"""Times the expert layer on the CPU beside llama.cpp's, which it downloads and builds.

[MOEQ_CPU_KERNELS=avx2] python benchmarks/cpu_peers.py SCRATCH_FOLDER [--threads 1 2]

With MOEQ_CPU_KERNELS=avx2, ggml is built for AVX2 too, and otherwise for all that the CPU has.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import moeq
import torch
from ggml_layer import Ggml, GgmlExperts, build
from moeq._bench.cell import check, sample_rows, worst_distance
from moeq._bench.experts import CheckedLayer
from moeq._bench.timing import read_call
from moeq._bench.workloads import Batch, Workload, pytorch_layer

# The peer of each scheme, and how far its rows may be from the unquantized layer's.
PEERS = {"w4afp8": ("Q4_0", 0.25), "w8a8": ("Q8_0", 0.05)}
CPU = torch.device("cpu")

Calls = list[Callable[[], torch.Tensor]]


def time_in_turns(contenders: list[Calls], rounds: int) -> list[float]:
    """Each one's median milliseconds for a call. Taking turns, they share the machine's noise."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(1 + rounds):
        for calls, own in zip(contenders, times, strict=True):
            start = time.perf_counter()
            for call in calls:
                call()
            own.append(1e3 * (time.perf_counter() - start) / len(calls))
    return [statistics.median(own[1:]) for own in times]


def check_peer(name: str, output: torch.Tensor, batch: Batch, bound: float) -> None:
    gate_up, down = batch.workload.distinct_weights(CPU)
    rows, (ids, weights) = sample_rows(len(output)), batch.choices[0]
    expected = pytorch_layer(gate_up, down, batch.x[rows], ids[rows] % len(down), weights[rows])
    distance = worst_distance(output, rows, expected.float())
    if not distance <= bound:
        raise moeq.Error(f"{name}: found a row {distance:.1%} from bf16, expected {bound:.0%}")


def compare(
    ggml: Ggml, workload: Workload, scheme: str, options: argparse.Namespace
) -> Iterator[list[object]]:
    peer_name, bound = PEERS[scheme]
    ours, theirs = CheckedLayer(workload, scheme, CPU), GgmlExperts(ggml, workload, peer_name)
    read, read_bytes = read_call(CPU)
    for tokens in options.tokens:
        batch = Batch.random(workload, tokens, "uniform", CPU)
        contenders: list[Calls] = [
            [partial(layer, x, *choice) for choice in batch.choices]
            for layer, x in ((ours.experts, batch.x), (theirs, batch.x.float()))
        ]
        check(scheme, contenders[0][-1](), ours.experts._layout, partial(ours.reference, batch))
        check_peer(peer_name, contenders[1][0](), batch, bound)
        for threads in options.threads:
            torch.set_num_threads(threads)
            ggml.set_threads(threads)
            own, peer, reading = time_in_turns([*contenders, [read]], options.rounds)
            size = batch.bytes(ours.sizes)
            share = size / own / (read_bytes / reading)
            yield [
                *(workload.name, f"`{scheme}`, {peer_name}", threads, tokens),
                *(f"{own:.3g}", f"{peer:.3g}", f"{peer / own:.2f}x"),
                f"{share:.0%} of {read_bytes / reading / 1e6:.0f} GB/s",
            ]
    theirs.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", type=Workload.parse, nargs="+")
    parser.add_argument("--scheme", choices=PEERS, nargs="+", default=PEERS)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 512])
    parser.add_argument("--threads", type=int, nargs="+", default=[torch.get_num_threads()])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    forced = os.environ.get("MOEQ_CPU_KERNELS", "").lower()
    library, package = build(options.scratch, only_avx2=forced == "avx2")
    ggml = Ggml(library)
    print(f"ggml of {package}, {'with' if ggml.has_avx512 else 'without'} AVX-512 VNNI\n")
    print("| Model | Schemes | Threads | Tokens | moeq, ms | ggml | Ratio | Of the read rate |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for workload in options.model or [Workload.parse("qwen3-30b")]:
        for scheme in options.scheme:
            for row in compare(ggml, workload, scheme, options):
                print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
