"""Lays out what inspection found, for people."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from moeq._sizes import size_text
from moeq._terminal import printable, ranges_text

_GPU_FAMILIES = {"sm90": "Hopper", "sm80": "other GPUs"}


def schemes_text(group: dict[str, Any]) -> str:
    gate, up, down = group["gate"], group["up"], group["down"]
    if gate == up == down:
        return str(gate)
    if gate == up:
        return f"gate and up {gate}; down {down}"
    return f"gate {gate}; up {up}; down {down}"


def _scheme_lines(report: dict[str, Any]) -> Iterator[str]:
    alike = groupby(report["layers"], lambda layer: (layer["groups"], layer.get("function")))
    for (groups, function), layers in alike:
        yield ""
        yield f"Layers {ranges_text(layer['layer'] for layer in layers)}"
        if function:
            yield f"  function: {function}"
        for index, group in enumerate(groups):
            differs = "  (differs)" if index else ""
            yield f"  experts {ranges_text(group['experts'])}: {schemes_text(group)}{differs}"

    if report["linears"]:
        yield ""
        yield "Quantized linear layers"
        counts = Counter((name.rpartition(".")[2], s) for name, s in report["linears"].items())
        for (name, scheme), count in sorted(counts.items()):
            yield f"  {count} x {name}: {scheme}"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    version = f", version {report['format_version']}" if report["format_version"] else ""
    yield f"Format: {report['format']}{version}"
    yield (
        f"Model: {report['model_type']}, {report['num_layers']} layers, {report['num_experts']} "
        f"experts of {report['hidden_size']} x {report['expert_size']}"
    )
    sizes = (f"{part.replace('_', ' ')} {size_text(n)}" for part, n in report["bytes"].items() if n)
    yield f"Size: {', '.join(sizes)}"

    yield from report["notes"]
    yield from _scheme_lines(report)

    yield ""
    yield "Kernels"
    for scheme, kernels in report["kernels"].items():
        yield f"  {scheme}"
        for family, gpus in _GPU_FAMILIES.items():
            if family in kernels:
                yield f"    {gpus} ({family} kernels): {kernels[family]}"
        yield f"    this CPU: {kernels['cpu']}"
    if report["gpu_family"]:
        yield f"  This machine's GPU runs the {report['gpu_family']} kernels."

    if report["unmatched_patterns"]:
        yield ""
        yield "Patterns that match nothing"
        yield from (f"  {pattern}" for pattern in report["unmatched_patterns"])


def format_report(report: dict[str, Any]) -> str:
    return printable(_lines(report))


def format_plan(plan: dict[str, Any]) -> str:
    size = (
        f"Would write {size_text(plan['bytes'])} of tensors, with {plan['bits_per_weight']:.3f} "
        "bits for each weight of the routed experts"
    )
    return printable([size, *plan["warnings"], *_scheme_lines(plan)])
