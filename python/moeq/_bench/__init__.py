"""`moeq bench`: the whole expert layer beside PyTorch in bf16, each result checked."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial

import torch

from moeq import _core, _ops
from moeq._bench.timing import Ceilings, time_calls
from moeq._bench.workloads import MODELS, Workload, pytorch_layer
from moeq._modules import Experts, check_device, default_device, quantize_experts

_STAGES = ("sort", "gate/up", "rotate", "down", "combine")
_CHECKED_ROWS = 8


@dataclass(frozen=True)
class Cell:
    scheme: str
    model: str
    tokens: int
    microseconds: float
    floor_microseconds: float
    pytorch_microseconds: float
    distance: float  # Of the worst checked row from the reference back end.
    stage_microseconds: dict[str, float]
    tiles: str


class _Case:
    """One token count of one workload, with enough routings to keep weights out of the cache."""

    def __init__(
        self, workload: Workload, tokens: int, weights: tuple[torch.Tensor, torch.Tensor]
    ) -> None:
        self.workload, self.tokens, self.device = workload, tokens, weights[0].device
        self.x = torch.randn(tokens, workload.hidden, dtype=torch.bfloat16, device=self.device)
        self.routings = [
            workload.random_routing(tokens, self.device) for _ in range(16 if tokens <= 16 else 2)
        ]
        calls = [partial(pytorch_layer, *weights, self.x, *routing) for routing in self.routings]
        self.pytorch_microseconds = time_calls(calls, self.device).microseconds

    def measure(
        self, scheme: str, experts: Experts, host_blocks: torch.Tensor, ceilings: Ceilings
    ) -> Cell:
        layer = _ops.layer_of(experts._layout)
        timing = time_calls([partial(experts, self.x, *r) for r in self.routings], self.device)
        eight_bit = "a16" not in layer.schemes[0]
        distance = self._distance(timing.output, host_blocks, experts._layout)
        # See "Accuracy of the kernels" in the manual for where these bounds come from.
        bound = (0.03 if eight_bit else 0.008) if self.device.type == "cuda" else 0.1
        if not distance <= bound:
            raise _core.Error(
                f"{scheme}, {self.workload.name}, {self.tokens} tokens: found a row at a distance "
                f"of {distance:.3g} from the reference, expected at most {bound}"
            )
        active = statistics.mean(ids.unique().numel() for ids, _ in self.routings)
        size = active * layer.bytes / layer.experts + 2 * self.x.nbytes
        on_gpu = self.device.type == "cuda"
        return Cell(
            scheme,
            self.workload.name,
            self.tokens,
            timing.microseconds,
            ceilings.floor(size, self.workload.operations(self.tokens), eight_bit),
            self.pytorch_microseconds,
            distance,
            self._stages(experts, timing.microseconds) if on_gpu else {},
            layer.describe_plan(self.tokens, self.workload.top_k, self.device.index)
            if on_gpu
            else "",
        )

    def _distance(self, output: torch.Tensor, host_blocks: torch.Tensor, layout: str) -> float:
        rows = torch.linspace(0, self.tokens - 1, _CHECKED_ROWS).long().unique()
        x, ids, weights = (tensor[rows].cpu() for tensor in (self.x, *self.routings[-1]))
        expected = _ops.run(x.float(), ids, weights, host_blocks, layout, True)
        errors = (output[rows].cpu() - expected).norm(dim=1) / expected.norm(dim=1)
        return float(errors.max()) if output.isfinite().all() else float("nan")

    def _stages(self, experts: Experts, total: float) -> dict[str, float]:
        """What each kernel adds to those before it. They overlap, so none is timed alone."""
        ends = [0.0]
        for limit in range(1, len(_STAGES)):
            run = partial(
                _ops.run,
                blocks=experts.blocks,
                layout=experts._layout,
                reference=False,
                kernel_limit=limit,
            )
            calls = [partial(run, self.x, *routing) for routing in self.routings]
            ends.append(time_calls(calls, self.device).microseconds)
        ends.append(total)
        return {stage: ends[i + 1] - ends[i] for i, stage in enumerate(_STAGES)}


def _cells(
    workload: Workload,
    schemes: list[str],
    token_counts: list[int],
    device: torch.device,
    ceilings: Ceilings,
) -> Iterator[Cell]:
    weights = workload.random_weights(device)
    cases = [_Case(workload, tokens, weights) for tokens in token_counts]
    for scheme in schemes:
        experts = quantize_experts(*weights, scheme)
        host_blocks = experts.blocks
        experts.to(device)
        for case in cases:
            yield case.measure(scheme, experts, host_blocks, ceilings)
        if device.type == "cuda":
            torch.cuda.empty_cache()


def _print_header(machine: str, ceilings: Ceilings) -> None:
    rates = ""
    if ceilings.operations_8_bit and ceilings.operations_16_bit:
        rates = (
            f", FP8 GEMM {ceilings.operations_8_bit / 1e6:.0f} TFLOPS"
            f", bf16 GEMM {ceilings.operations_16_bit / 1e6:.0f} TFLOPS"
        )
    print(f"{machine}: read {ceilings.bytes / 1e3:.0f} GB/s{rates}. Times are in microseconds.")
    print(
        f"{'scheme':<12}{'model':<11}{'tokens':>6}{'time':>10}{'of floor':>9}{'bf16':>10}"
        f"{'ratio':>7}{'error':>7}  {' + '.join(_STAGES) + '; tiles' if rates else ''}"
    )


def _print_cell(cell: Cell) -> None:
    stages = " + ".join(f"{time:.1f}" for time in cell.stage_microseconds.values())
    print(
        f"{cell.scheme:<12}{cell.model:<11}{cell.tokens:>6}{cell.microseconds:>10.1f}"
        f"{cell.floor_microseconds / cell.microseconds:>9.0%}{cell.pytorch_microseconds:>10.1f}"
        f"{cell.pytorch_microseconds / cell.microseconds:>6.2f}x{cell.distance:>7.1%}"
        f"  {stages}{'; ' if stages else ''}{cell.tiles}",
        flush=True,
    )


def _print_summary(scheme: str, cells: list[Cell]) -> None:
    ratios = [cell.pytorch_microseconds / cell.microseconds for cell in cells]
    share = statistics.geometric_mean(cell.floor_microseconds / cell.microseconds for cell in cells)
    print(
        f"{scheme}, geometric mean of {len(cells)} cells: {share:.0%} of the floor, "
        f"{statistics.geometric_mean(ratios):.2f}x PyTorch bf16 (at least {min(ratios):.2f}x)"
    )


@torch.inference_mode()
def bench(
    *,
    device: str | None,
    schemes: list[str] | None,
    models: list[str] | None,
    token_counts: list[int] | None,
    as_json: bool,
) -> None:
    target = check_device(device) if device else default_device()
    on_gpu = target.type == "cuda"
    workloads = [Workload.parse(name) for name in models or (MODELS if on_gpu else ["qwen3-30b"])]
    schemes = schemes or ["w4afp8"]
    token_counts = token_counts or ([1, 16, 128, 1024, 8192] if on_gpu else [1, 16, 512])
    for scheme in schemes:
        # A misspelt name should not cost a whole run.
        quantize_experts(torch.ones(1, 2, 1), torch.ones(1, 1, 1), scheme)
    if on_gpu:
        torch.cuda.set_device(target)
    torch.manual_seed(0)

    machine = (
        torch.cuda.get_device_name(target) if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    )
    ceilings = Ceilings.measure(target)
    if not as_json:
        _print_header(machine, ceilings)
    cells = []
    for workload in workloads:
        for cell in _cells(workload, schemes, token_counts, target, ceilings):
            cells.append(cell)
            if not as_json:
                _print_cell(cell)
    if as_json:
        results = {
            "machine": machine,
            "ceilings": asdict(ceilings),
            "cells": [asdict(c) for c in cells],
        }
        print(json.dumps(results, indent=2))
        return
    for scheme in schemes:
        _print_summary(scheme, [cell for cell in cells if cell.scheme == scheme])
