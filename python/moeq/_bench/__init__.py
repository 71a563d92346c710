"""`moeq bench`: the layers beside PyTorch in bf16, each result checked."""

import json
import statistics
from dataclasses import asdict
from itertools import chain

import torch

from moeq._bench.cell import Cell
from moeq._bench.dense import dense_cells
from moeq._bench.experts import STAGES, expert_cells
from moeq._bench.timing import Ceilings
from moeq._bench.workloads import MODELS, Workload
from moeq._modules import check_device, default_device, quantize_experts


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
        f"{'ratio':>7}{'error':>7}  {' + '.join(STAGES) + '; tiles' if rates else ''}"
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
    models = models or ([*MODELS, "dense"] if on_gpu else ["qwen3-30b"])
    workloads = [Workload.parse(name) for name in models if name != "dense"]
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
    runs = [expert_cells(w, schemes, token_counts, target, ceilings) for w in workloads]
    if "dense" in models:
        runs.append(dense_cells(token_counts, target, ceilings))
    cells = []
    for cell in chain(*runs):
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
    for scheme in dict.fromkeys(cell.scheme for cell in cells):
        _print_summary(scheme, [cell for cell in cells if cell.scheme == scheme])
