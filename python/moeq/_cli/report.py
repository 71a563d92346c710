"""Lays out what inspection and evaluation found, for people."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from moeq._terminal import printable, ranges_text


def size_text(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def _schemes(group: dict[str, Any]) -> str:
    gate, up, down = group["gate"], group["up"], group["down"]
    if gate == up == down:
        return str(gate)
    if gate == up:
        return f"gate and up {gate}; down {down}"
    return f"gate {gate}; up {up}; down {down}"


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

    alike = groupby(report["layers"], lambda layer: (layer["groups"], layer.get("function")))
    for (groups, function), layers in alike:
        yield ""
        yield f"Layers {ranges_text(layer['layer'] for layer in layers)}"
        if function:
            yield f"  function: {function}"
        for index, group in enumerate(groups):
            differs = "  (differs)" if index else ""
            yield f"  experts {ranges_text(group['experts'])}: {_schemes(group)}{differs}"

    if report["linears"]:
        yield ""
        yield "Quantized linear layers"
        counts = Counter((name.rpartition(".")[2], s) for name, s in report["linears"].items())
        for (name, scheme), count in sorted(counts.items()):
            yield f"  {count} x {name}: {scheme}"

    yield ""
    yield "Kernels"
    for scheme, kernels in report["kernels"].items():
        yield f"  {scheme}"
        yield f"    Hopper: {kernels['gpu']}"
        yield f"    this CPU: {kernels['cpu']}"

    if report["unmatched_patterns"]:
        yield ""
        yield "Patterns that match nothing"
        yield from (f"  {pattern}" for pattern in report["unmatched_patterns"])


def format_report(report: dict[str, Any]) -> str:
    return printable(_lines(report))


def format_evaluation(figures: dict[str, float]) -> str:
    change = figures["perplexity"] / figures["source_perplexity"] - 1
    error = figures["ratio_error"]
    rows = {
        "Perplexity": f"{figures['perplexity']:.4f} ({change:+.2%} +- {error:.2%})",
        "Source's perplexity": f"{figures['source_perplexity']:.4f}",
        "KL divergence": f"{figures['kl']:.5f}",
        "Top-1 agreement": f"{figures['top1_agreement']:.2%}",
        "Predicted tokens": f"{figures['tokens']}",
    }
    return "\n".join(f"{name:<21}{value}" for name, value in rows.items())
