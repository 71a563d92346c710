"""Times moeq's whole layer beside Humming's two GEMMs and PyTorch in bf16, in one run on one GPU.

python benchmarks/peers.py RESULTS.json
"""

import argparse
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import asdict
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from humming_formats import FORMATS
from isolation import Child, JobError
from moeq._bench.experts import CheckedLayer, time_pytorch
from moeq._bench.table import describe_machine
from moeq._bench.timing import Roofline, release_cached_memory
from moeq._bench.workloads import TARGET_MODELS, TARGET_TOKENS, Batch, Workload
from peer_report import HUMMING, MOEQ, PYTORCH, TARGETS, failures, report

Run = dict[str, Any]

_GPU = torch.device("cuda", 0)
_SECONDS_PER_JOB = 60
MIXED = ["w4afp8+w8a8", "w4a16+w8a8"]


def usual_scheme(scheme: str) -> str:
    """Humming has one scheme for a layer, so it gets the smaller of a mixed one's."""
    return scheme.partition("+")[0]


# Jobs for the child processes. Only they import Humming.


@lru_cache(maxsize=2)  # moeq's and Humming's, for all token counts.
def _layer(kind: Callable[..., Any], workload: Workload, scheme: str) -> Any:
    return kind(workload, scheme, _GPU)


def _batch(workload: Workload, tokens: int) -> Batch:
    release_cached_memory()
    return Batch.random(workload, tokens, "uniform", _GPU)


def _measure_machine() -> tuple[str, Roofline]:
    return torch.cuda.get_device_name(_GPU), Roofline.measure(_GPU)


def _floor(workload: Workload, scheme: str, tokens: int, roofline: Roofline) -> float:
    floor: float = _layer(CheckedLayer, workload, scheme).floor(_batch(workload, tokens), roofline)
    return floor


def _time_pytorch(workload: Workload, tokens: int) -> Run:
    return {"microseconds": time_pytorch([_batch(workload, tokens)])[0]}


def _time_moeq(workload: Workload, scheme: str, tokens: int, roofline: Roofline) -> Run:
    layer = _layer(CheckedLayer, workload, scheme)
    cell = layer.measure(_batch(workload, tokens), roofline, stages=False)
    return {"microseconds": cell.microseconds, "distance": cell.distance, "tiles": cell.tiles}


def _time_humming(workload: Workload, scheme: str, tokens: int, mode: str) -> Run:
    from humming_gemms import HummingLayer

    run: Run = _layer(HummingLayer, workload, scheme).measure(_batch(workload, tokens), mode)
    return run


def _compile(*arguments: Any) -> None:
    from humming_gemms import compile_kernel

    compile_kernel(*arguments)


def _compile_humming(options: argparse.Namespace) -> None:
    """In processes, as a good part of each compilation is Python."""
    started = time.monotonic()
    context = multiprocessing.get_context("spawn")
    schemes = dict.fromkeys(map(usual_scheme, options.scheme))
    # Equal kernels come from nearby token counts, and side by side one would wait for the other.
    jobs = [
        (workload, scheme, is_down, tokens, mode)
        for tokens in sorted(options.tokens, reverse=True)
        for workload, scheme, is_down in product(options.model, schemes, (False, True))
        for mode in FORMATS[scheme].modes
    ]
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), len(jobs)), context) as pool:
        futures = [pool.submit(_compile, *job) for job in jobs]
        errors = [error for future in futures if (error := future.exception())]
    seconds = time.monotonic() - started
    print(f"Compiled {len(jobs) - len(errors)} of Humming's kernels in {seconds:.0f} s", flush=True)
    if errors:
        print(f"{len(errors)} failed, and their cells will try again. The first: {errors[0]!r}")


class _Comparison:
    def __init__(self, options: argparse.Namespace, child: Child) -> None:
        self._options, self._child, self._started = options, child, time.monotonic()
        machine, self._ceilings = child.run(_measure_machine)
        print(describe_machine(machine, self._ceilings), flush=True)
        packages = ["torch", *(["humming-kernels"] if "humming" in options.only else [])]
        self.results: dict[str, Any] = {
            "machine": machine,
            "ceilings": asdict(self._ceilings),
            "versions": {name: importlib.metadata.version(name) for name in packages},
            "cells": [],
            "skipped": [],
        }
        self._pytorch_runs: dict[tuple[Workload, int], Run] = {}

    def _run(self, label: str, contender: str, mode: str, *job: Any) -> Run:
        run = {"contender": contender, "mode": mode}
        try:
            run |= self._child.run(*job)
            outcome = f"{run['microseconds']:.1f}  {run.get('tiles', '')}"
        except JobError as error:
            run["failure"] = outcome = str(error)
        seconds = time.monotonic() - self._started
        print(f"[{seconds:4.0f} s] {label}, {contender} {mode}: {outcome}", flush=True)
        return run

    def _record(self, cell: dict[str, Any], run: Run) -> None:
        cell["runs"].append(run)
        self.save()

    def save(self) -> None:
        """Whole or not at all, so that a run which is cut short leaves its results."""
        partial = self._options.results.with_suffix(".partial")
        partial.write_text(json.dumps(self.results, indent=1))
        partial.replace(self._options.results)

    def measure(self, workload: Workload, scheme: str, tokens: int) -> None:
        label, only = f"{scheme}, {workload.name}, {tokens}", self._options.only
        try:
            floor = self._child.run(_floor, workload, scheme, tokens, self._ceilings)
        except JobError as error:
            self.results["skipped"].append(f"{label} tokens: {error}")
            return
        cell = {"scheme": scheme, "model": workload.name, "tokens": tokens}
        cell |= {"floor_microseconds": floor, "runs": []}
        self.results["cells"].append(cell)
        if "moeq" in only:
            job = (_time_moeq, workload, scheme, tokens, self._ceilings)
            self._record(cell, self._run(label, MOEQ, "", *job))
        usual = usual_scheme(scheme)
        for mode in FORMATS[usual].modes if "humming" in only else ():
            run = self._run(label, HUMMING, mode, _time_humming, workload, usual, tokens, mode)
            self._record(cell, run)
        if "pytorch" in only:
            if (workload, tokens) not in self._pytorch_runs:
                run = self._run(label, PYTORCH, "", _time_pytorch, workload, tokens)
                self._pytorch_runs[workload, tokens] = run
            self._record(cell, self._pytorch_runs[workload, tokens])


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("results", type=Path, help="the JSON file to write")
    parser.add_argument("--scheme", nargs="+", choices=[*TARGETS, *MIXED], default=[*TARGETS])
    parser.add_argument(
        "--model", nargs="+", type=Workload.parse, default=[*map(Workload.parse, TARGET_MODELS)]
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=TARGET_TOKENS)
    contenders = ["moeq", "humming", "pytorch"]
    parser.add_argument("--only", nargs="+", choices=contenders, default=contenders)
    options = parser.parse_args()
    if min(options.tokens) < 1:
        parser.error(f"--tokens: found {min(options.tokens)}, expected a positive integer")
    if not options.results.parent.is_dir():
        parser.error(f"found no folder {options.results.parent}")
    if "humming" in options.only and importlib.util.find_spec("humming") is None:
        parser.error("found no Humming: install humming-kernels, or leave it out with --only")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    return options


def main() -> int:
    options = _parse_options()
    with closing(Child(_SECONDS_PER_JOB)) as child:
        if "humming" in options.only:
            _compile_humming(options)
        comparison = _Comparison(options, child)
        for scheme, workload, tokens in product(options.scheme, options.model, options.tokens):
            comparison.measure(workload, scheme, tokens)
    comparison.save()
    print(f"\n{report(comparison.results)}")
    return 1 if failures(comparison.results) else 0


if __name__ == "__main__":
    sys.exit(main())
