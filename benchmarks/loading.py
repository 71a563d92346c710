"""Times loading the experts of a checkpoint, beside a plain read of the same bytes.

python benchmarks/loading.py SCRATCH_FOLDER [--device cuda] [--layers 12] [--model qwen3-30b]
"""

import argparse
import itertools
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import moeq
import torch
from float_checkpoint import write_float_checkpoint
from moeq import _cli, _core
from moeq._bench.timing import empty_bytes
from moeq._bench.workloads import Workload
from moeq._sources import parse_quantization
from moeq._torch.devices import check_device, default_device
from moeq._torch.modules import Experts

_PIECE_BYTES = 16 << 20


def quantize(source: Path, target: Path, format_name: str) -> Path:
    with redirect_stdout(sys.stderr):
        if _cli.main(["quantize", str(source), str(target), "--format", format_name]):
            sys.exit(1)
    return target


class PlainReader:
    """All threads read; for a GPU, each into two pinned buffers that it uploads from in turn."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._threads = device, torch.get_num_threads()
        shape = (self._threads, 2, _PIECE_BYTES)
        self._pinned = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")

    def read(self, path: Path) -> torch.Tensor:
        target = empty_bytes(path.stat().st_size, self._device)
        pieces = list(enumerate(torch.split(target, _PIECE_BYTES)))

        def read_share(descriptor: int, thread: int) -> None:
            sent: list[torch.cuda.Event] = []
            for turn, (index, piece) in enumerate(pieces[thread :: self._threads]):
                buffer = self._pinned[thread, turn % 2, : len(piece)] if piece.is_cuda else piece
                if len(sent) >= 2:
                    sent[-2].synchronize()
                if os.preadv(descriptor, [buffer.numpy().data], index * _PIECE_BYTES) != len(piece):
                    raise OSError(f"{path}: a read came back short")
                if piece.is_cuda:
                    piece.copy_(buffer, non_blocking=True)
                    sent.append(torch.cuda.current_stream(piece.device).record_event())
            if sent:
                sent[-1].synchronize()

        with path.open("rb") as file, ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(read_share, itertools.repeat(file.fileno()), range(self._threads)))
        return target


def _bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def measure(work: Callable[[], object], device: torch.device, runs: int) -> tuple[float, int]:
    """The median seconds of a run, and the bytes that one reads."""
    seconds, before = [], _bytes_read()
    for _ in range(runs):
        start = time.perf_counter()
        result = work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
        del result
    return statistics.median(seconds), (_bytes_read() - before) // runs


def run(
    scratch: Path, workload: Workload, layers: int, device: torch.device
) -> dict[str, tuple[float, int]]:
    source = write_float_checkpoint(scratch / "bf16", workload, layers)
    packed = quantize(source, scratch / "packed", "moeq")
    unpermuted = quantize(source, scratch / "unpermuted", "compressed-tensors")

    def load(folder: Path, scheme: str | None = None) -> list[Experts]:
        """From one open checkpoint, like load_model, which would need the rest of a model."""
        model = _core.Model(folder, parse_quantization(scheme))
        sources = map(model.experts, range(layers))
        return [Experts(each.layout, device, False)._read(each) for each in sources]

    def load_each(parallel: moeq.ExpertParallel | None = None) -> list[torch.nn.Module]:
        """Every call opens the checkpoint again."""
        return [moeq.load_experts(packed, i, device, parallel=parallel) for i in range(layers)]

    reader = PlainReader(device)

    def read_all(folder: Path) -> list[torch.Tensor]:
        return [reader.read(shard) for shard in sorted(folder.glob("*.safetensors"))]

    quarter = moeq.ExpertParallel(exchange="none", rank=0, ranks=4)
    rank = moeq.load_experts(packed, 0, device, parallel=quarter)
    # Two placements in which one expert of this rank differs.
    first = moeq.rebalance(rank).placement[0]
    second = first.clone()
    second[:2, 0] = first[:2, 0].flip(0)
    placements = itertools.cycle([second, first])
    tasks: dict[str, tuple[Callable[[], object], int]] = {
        "Plain read": (lambda: read_all(packed), 5),
        "Packed": (lambda: load(packed), 5),
        "Packed, by load_experts": (load_each, 5),
        "The same, for a rank of 4": (lambda: load_each(quarter), 5),
        "Unpermuted (compressed-tensors)": (lambda: load(unpermuted), 1),
        "Plain read of the bf16": (lambda: read_all(source), 3),
        "Online, from bf16": (lambda: load(source, "w4afp8"), 3),
        "Swapping one expert": (lambda: moeq.rebalance(rank, next(placements)), 51),
    }
    return {name: measure(work, device, runs) for name, (work, runs) in tasks.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="needs room for 1.5 times the experts in bf16")
    parser.add_argument("--device")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--model", type=Workload.parse, default="qwen3-30b")
    options = parser.parse_args()
    device = check_device(options.device or default_device())
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        results = run(Path(scratch), options.model, options.layers, device)
    print("| | ms | Times the plain read | MB read |\n|---|---|---|---|")
    for name, (seconds, size) in results.items():
        ratio = seconds / results["Plain read"][0]
        print(f"| {name} | {1e3 * seconds:.1f} | {ratio:.3f} | {size / 1e6:.1f} |")


if __name__ == "__main__":
    main()
