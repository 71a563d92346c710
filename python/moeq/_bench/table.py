"""The text that `moeq bench` prints."""

import statistics

from moeq._bench.cell import Cell
from moeq._bench.experts import STAGES
from moeq._bench.offload import OffloadCell, Stack
from moeq._bench.timing import Roofline


def describe_machine(machine: str, roofline: Roofline) -> str:
    rates = ""
    if roofline.operations_8_bit and roofline.operations_16_bit:
        kinds = (
            ("int8 mma.sync", "fp16 mma.sync") if roofline.is_bare else ("FP8 GEMM", "bf16 GEMM")
        )
        machine += f", {roofline.family} kernels"
        rates = (
            f", {kinds[0]} {roofline.operations_8_bit / 1e6:.0f} TFLOPS"
            f", {kinds[1]} {roofline.operations_16_bit / 1e6:.0f} TFLOPS"
        )
    return f"{machine}: read {roofline.bytes / 1e3:.0f} GB/s{rates}. Times are in microseconds."


def header(*, stages: bool, tiles: bool) -> str:
    return (
        f"{'scheme':<16}{'model':<17}{'routing':<8}{'tokens':>6}{'time':>10}{'of floor':>9}"
        f"{'bf16':>10}{'ratio':>7}{'error':>7}"
        f"  {' + '.join(STAGES) + '; ' if stages else ''}{'tiles' if tiles else ''}"
    )


def row(cell: Cell) -> str:
    stages = " + ".join(f"{time:.1f}" for time in cell.stage_microseconds.values())
    plain = cell.pytorch_microseconds
    baseline = (
        f"{plain:>10.1f}{plain / cell.microseconds:>6.2f}x" if plain else f"{'-':>10}{'-':>7}"
    )
    return (
        f"{cell.scheme:<16}{cell.model:<17}{cell.routing:<8}{cell.tokens:>6}"
        f"{cell.microseconds:>10.1f}{cell.floor_microseconds / cell.microseconds:>9.0%}"
        f"{baseline}{cell.distance:>7.1%}  {stages}{'; ' if stages else ''}{cell.tiles}"
    )


def summary(scheme: str, cells: list[Cell]) -> str:
    shares = [cell.floor_microseconds / cell.microseconds for cell in cells]
    text = (
        f"{scheme}, geometric mean of {len(cells)} cells: "
        f"{statistics.geometric_mean(shares):.0%} of the floor (at least {min(shares):.0%})"
    )
    ratios = [c.pytorch_microseconds / c.microseconds for c in cells if c.pytorch_microseconds]
    if not ratios:
        return text
    mean = statistics.geometric_mean(ratios)
    return f"{text}, {mean:.2f}x PyTorch bf16 (at least {min(ratios):.2f}x)"


def offload_header(scheme: str, stack: Stack) -> str:
    return (
        f"offload, {scheme}: {stack.layers} layers, {stack.total_bytes / 1e9:.1f} GB; upload "
        f"{stack.upload_rate / 1e9:.0f} GB/s, CPU layer {stack.cpu_rate / 1e9:.0f} GB/s. "
        "Times are in milliseconds, for all layers.\n"
        f"{'routing':<8}{'tokens':>7}{'on GPU':>8}  {'mode':<7}{'time':>8}{'bound':>8}"
        f"{'of bound':>9}{'hits':>6}{'LRU':>6}"
    )


def offload_row(cell: OffloadCell) -> str:
    lru = "-" if cell.lru_hit_rate is None else f"{cell.lru_hit_rate:.0%}"
    return (
        f"{cell.routing:<8}{cell.tokens:>7}{cell.resident_share:>8.0%}  {cell.mode:<7}"
        f"{cell.milliseconds:>8.1f}{cell.bound_milliseconds:>8.1f}"
        f"{cell.bound_milliseconds / cell.milliseconds:>9.0%}{cell.hit_rate:>6.0%}{lru:>6}"
    )


def describe_host_times(times: dict[str, float]) -> str:
    return "Host time of an eager call: " + ", ".join(f"{k} {v:.1f}" for k, v in times.items())
