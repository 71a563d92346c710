"""Times `moeq quantize` beside LLM Compressor's model_free_ptq, for docs/performance.md.

Each run is a process of its own. Its imports are not timed, and its source is in the page cache.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from statistics import median
from typing import TypeVar

T = TypeVar("T")

PEER = "LLM Compressor"
SAME_BYTES = "moeq, the same bytes"
CONTENDERS = {
    SAME_BYTES: ["--rounding", "minmax", "--format", "compressed-tensors"],
    "moeq, packed": ["--rounding", "minmax"],
    "moeq, packed, with the search": [],
}


@dataclass
class Cost:
    seconds: float
    processor_seconds: float
    peak_bytes: int


def write_source(folder: Path, layers: int) -> None:
    # They import PyTorch, which would count in the peak of every run.
    from float_checkpoint import write_float_checkpoint
    from moeq._bench.workloads import Workload

    write_float_checkpoint(folder, Workload.parse("qwen3-30b"), layers)


def _cost_of(work: Callable[[], object]) -> Cost:
    start, processor_start = time.perf_counter(), time.process_time()
    work()
    seconds, processor = time.perf_counter() - start, time.process_time() - processor_start
    # Unlike rusage, this does not start from the size of the parent.
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return Cost(seconds, processor, 1024 * int(peak))


def run_moeq(source: Path, target: Path, scheme: str, flags: list[str]) -> Cost:
    from moeq._cli import main as moeq

    def work() -> None:
        with redirect_stdout(StringIO()):
            if moeq(["quantize", str(source), str(target), "--scheme", scheme, *flags]) != 0:
                raise RuntimeError("moeq quantize failed")

    return _cost_of(work)


def run_peer(source: Path, target: Path, scheme: str) -> Cost:
    from llmcompressor import model_free_ptq

    return _cost_of(partial(model_free_ptq, source, target, scheme.upper(), device="cpu"))


def require_same_tensors(first: Path, second: Path) -> None:
    import torch
    from safetensors.torch import load_file

    found, expected = (
        {name: t for shard in folder.glob("*.safetensors") for name, t in load_file(shard).items()}
        for folder in (first, second)
    )
    if found.keys() != expected.keys() or not all(
        torch.equal(found[name], tensor) for name, tensor in expected.items()
    ):
        raise RuntimeError(f"{first}: found other tensors than in {second}")


def in_a_process(work: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()


def prepare(source: Path, target: Path) -> None:
    """No run pays for the writes of another, or for reading the disk."""
    shutil.rmtree(target, ignore_errors=True)
    os.sync()
    buffer = bytearray(2**24)
    for shard in source.iterdir():
        with shard.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def measure(
    source: Path, runs: dict[str, Callable[[Path, Path], Cost]], repeats: int
) -> dict[str, Cost]:
    """The median time and the largest peak. The runs take turns, so all meet the same noise."""
    costs: dict[str, list[Cost]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            prepare(source, source.parent / name)
            costs[name].append(in_a_process(partial(run, source, source.parent / name)))
    return {
        name: Cost(
            median(c.seconds for c in each),
            median(c.processor_seconds for c in each),
            max(c.peak_bytes for c in each),
        )
        for name, each in costs.items()
    }


def print_row(scheme: str, layers: int, name: str, cost: Cost, remark: str) -> None:
    figures = f"{cost.seconds:.2f} | {cost.processor_seconds:.2f} | {cost.peak_bytes / 2**20:.0f}"
    print(f"| `{scheme}` | {layers} | {name} | {figures} | {remark} |", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder on a disk with 25 GB to spare")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, default=10, help="of the larger model")
    options = parser.parse_args(arguments)
    # A thread that spins while it waits takes the core from the one that it waits for.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    print("| Scheme | Layers | Quantizer | Seconds | CPU seconds | Peak MiB | |")
    print("|---|--:|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory(dir=options.work) as name:
        work = Path(name)
        in_a_process(partial(write_source, work / "source", 1))
        for scheme in ("w8a8", "w4a16"):
            runs: dict[str, Callable[[Path, Path], Cost]] = {PEER: partial(run_peer, scheme=scheme)}
            for name, flags in CONTENDERS.items():
                # Eight bits have no search.
                if flags or scheme != "w8a8":
                    runs[name] = partial(run_moeq, scheme=scheme, flags=flags)
            costs = measure(work / "source", runs, options.repeats)
            in_a_process(partial(require_same_tensors, work / SAME_BYTES, work / PEER))
            for name, cost in costs.items():
                speed = f"{costs[PEER].seconds / cost.seconds:.1f}x as fast" * (name != PEER)
                print_row(scheme, 1, name, cost, speed)

        in_a_process(partial(write_source, work / "larger", options.layers))
        runs = {"moeq": partial(run_moeq, scheme="w4afp8", flags=[])}
        small, large = (
            measure(work / source, runs, options.repeats)["moeq"] for source in ("source", "larger")
        )
        print_row("w4afp8", 1, "moeq's defaults", small, "")
        growth = f"{large.seconds / small.seconds:.1f}x the time of one layer"
        print_row("w4afp8", options.layers, "moeq's defaults", large, growth)


if __name__ == "__main__":
    main()
