"""`moeq bench`: the layers beside PyTorch in bf16, each result checked."""

import json
import sys
from dataclasses import asdict
from itertools import chain

import torch

from moeq import _core
from moeq._bench import table
from moeq._bench.dense import dense_cells
from moeq._bench.experts import expert_cells, schemes_in
from moeq._bench.host import host_times
from moeq._bench.offload import ROUTINGS, OffloadCell, Stack, offload_cells
from moeq._bench.timing import Roofline
from moeq._bench.workloads import (
    CLIFF_MODELS,
    CLIFF_TOKENS,
    TARGET_MODELS,
    TARGET_TOKENS,
    Workload,
)
from moeq._experts import quantize_experts
from moeq._torch.devices import check_device, default_device


def _defaults(on_gpu: bool, cliffs: bool) -> tuple[list[str], list[int], list[str]]:
    """Models, token counts and routings."""
    if cliffs:
        return [*CLIFF_MODELS], CLIFF_TOKENS, ["uniform", "zipf"]
    if on_gpu:
        return [*TARGET_MODELS, "dense", "host"], TARGET_TOKENS, ["uniform"]
    return ["qwen3-30b"], [1, 16, 512], ["uniform"]


def _offload(
    scheme: str, routings: list[str], device: torch.device, as_json: bool
) -> list[OffloadCell]:
    stack = Stack(Workload.parse("qwen3-235b"), scheme, None, device)
    if not as_json:
        print(table.offload_header(scheme, stack))
    cells = []
    for cell in offload_cells(stack, routings, TARGET_TOKENS[-1]):
        cells.append(cell)
        if not as_json:
            print(table.offload_row(cell), flush=True)
    return cells


@torch.inference_mode()
def bench(
    *,
    device: str | None,
    schemes: list[str] | None,
    models: list[str] | None,
    token_counts: list[int] | None,
    routings: list[str] | None,
    cliffs: bool,
    baseline: bool,
    stages: bool,
    as_json: bool,
) -> None:
    target = check_device(device) if device else default_device()
    on_gpu = target.type == "cuda"
    default_models, default_tokens, default_routings = _defaults(on_gpu, cliffs)
    models = models or default_models
    token_counts = token_counts or default_tokens
    offload_routings, routings = routings or ROUTINGS, routings or default_routings
    workloads = [
        Workload.parse(name) for name in models if name not in ("dense", "host", "offload")
    ]
    if "offload" in models and not on_gpu:
        raise _core.Error("--model: found offload on the CPU, expected a GPU for it")
    schemes = schemes or ["w4afp8"]
    for scheme in chain(*map(schemes_in, schemes)):
        # A misspelt name should not cost a whole run.
        quantize_experts(torch.ones(1, 2, 1), torch.ones(1, 1, 1), scheme)
    if on_gpu:
        torch.cuda.set_device(target)
    torch.manual_seed(0)

    machine = (
        torch.cuda.get_device_name(target) if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    )
    roofline = Roofline.measure(target)
    if not as_json:
        print(table.describe_machine(machine, roofline))
        if workloads or "dense" in models:
            print(table.header(stages=stages and on_gpu, tiles=on_gpu))
    has_grouped_gemm = not on_gpu or torch.cuda.get_device_capability(target)[0] in (9, 10)
    if baseline and workloads and not has_grouped_gemm:
        print("moeq: no bf16 experts: on this GPU, PyTorch's cannot be captured", file=sys.stderr)
    runs = [
        expert_cells(
            w,
            schemes,
            token_counts,
            routings,
            target,
            roofline,
            baseline=baseline and has_grouped_gemm,
            stages=stages,
        )
        for w in workloads
    ]
    if "dense" in models:
        runs.append(dense_cells(token_counts, target, roofline, baseline=baseline))
    cells = []
    for cell in chain(*runs):
        cells.append(cell)
        if not as_json:
            print(table.row(cell), flush=True)
    host = host_times(target) if "host" in models else {}
    offloaded = {
        scheme: [*map(asdict, _offload(scheme, offload_routings, target, as_json))]
        for scheme in (schemes if "offload" in models else ())
    }
    if as_json:
        results = {
            "machine": machine,
            "ceilings": asdict(roofline),
            "cells": [asdict(c) for c in cells],
            "host_microseconds": host,
            "offload": offloaded,
        }
        print(json.dumps(results, indent=2))
        return
    for scheme in dict.fromkeys(cell.scheme for cell in cells):
        print(table.summary(scheme, [cell for cell in cells if cell.scheme == scheme]))
    if host:
        print(table.describe_host_times(host))
