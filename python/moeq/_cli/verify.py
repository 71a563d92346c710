"""`moeq verify`: judges and lays out what the core measured."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from moeq import _core
from moeq._lazy import require_torch
from moeq._progress import progress_bar

Report = dict[str, Any]

_LISTED = 10
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def _worst_projection(projections: dict[str, dict[str, float]]) -> dict[str, Any]:
    name = max(projections, key=lambda p: projections[p]["error"] / projections[p]["limit"])
    errors = {key: value["error"] for key, value in projections.items()}
    return {"worst": name, **projections[name], **errors}


def verify(folder: Path, source: Path | None, threshold: float | None) -> Report:
    """`threshold` replaces the core's limits for quantized matrices."""
    model, original = _core.Model(folder, None), _core.Model(source, None) if source else None
    if original:
        original.keep_as_stored()
    with progress_bar("Verifying") as progress:
        report: Report = json.loads(model.verify(original, progress))
    if not original:
        return report

    def judged(measured: dict[str, Any]) -> dict[str, float]:
        limit = threshold if threshold and measured["is_quantized"] else measured["limit"]
        return {"error": measured["error"], "limit": limit}

    report["experts"] = [
        {"layer": layer["layer"], "expert": index}
        | _worst_projection({name: judged(value) for name, value in projections.items()})
        for layer in report.pop("layers")
        for index, projections in enumerate(layer["experts"])
    ]
    report["others"] = [{"name": name} | judged(value) for name, value in report["others"].items()]
    return report


def add_costs(report: Report, source: Path) -> None:
    """Checking needs no PyTorch, tokenizer or much memory, so without them the report says so."""
    try:
        with require_torch("Running the source"):
            from moeq._calibration.sensitivity import sensitivities
            from moeq._calibration.streamed import StreamedModel
            from moeq._hf.pretrained import load_tokenizer
            from moeq._torch.devices import default_device
        load_tokenizer(source)
        layers = sensitivities(StreamedModel(source, default_device(), as_stored=True), None)
    except (_core.Error, ModuleNotFoundError, RuntimeError) as error:
        report["why_no_costs"] = str(error)
        return
    for part in report["experts"]:
        costs = layers[part["layer"]][part["expert"]].tolist()
        part["cost"] = sum(
            c * part.get(p, 0) ** 2 for p, c in zip(_PROJECTIONS, costs, strict=True)
        )


def name_of(part: dict[str, Any]) -> str:
    if "name" in part:
        return str(part["name"])
    return f"layer {part['layer']}, expert {part['expert']}, {part['worst']}"


def _worst_first(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(parts, key=lambda part: -part["error"] / part["limit"])


def past_the_limit(report: Report) -> list[dict[str, Any]]:
    parts = report.get("experts", []) + report.get("others", [])
    return _worst_first([part for part in parts if part["error"] > part["limit"]])


def _listing(parts: list[dict[str, Any]]) -> Iterator[str]:
    for part in _worst_first(parts)[:_LISTED]:
        verdict = f"  (past the limit of {part['limit']:.1%})" * (part["error"] > part["limit"])
        yield f"  {part['error']:7.2%}  {name_of(part)}{verdict}"


def _costliest(experts: list[dict[str, Any]]) -> Iterator[str]:
    total = sum(part["cost"] for part in experts)
    if total > 0:
        yield ""
        yield "Experts whose error costs most, by their share of the estimated KL divergence"
        for part in sorted(experts, key=lambda part: -part["cost"])[:_LISTED]:
            yield f"  {part['cost'] / total:7.2%}  layer {part['layer']}, expert {part['expert']}"


def report_lines(report: Report) -> Iterator[str]:
    yield f"Tensors: {report['tensors']}, all accounted for and finite"
    unchecked = report["tensors"] - report["checksums"]
    yield f"Checksums: {report['checksums']} match" + f", {unchecked} tensors have none" * (
        unchecked > 0
    )
    if "experts" not in report:
        return
    errors = [part["error"] for part in report["experts"]]
    yield (
        f"Experts: {len(errors)}, with weight errors from {min(errors):.2%} to {max(errors):.2%}, "
        f"median {median(errors):.2%}"
    )
    changed = [part for part in report["others"] if part["error"] > 0]
    same = len(report["others"]) - len(changed)
    yield f"Other tensors: {same} as in the source, {len(changed)} not"
    if "why_no_costs" in report:
        yield f"The experts' errors were not weighed by their cost. {report['why_no_costs']}"
    if "cost" in report["experts"][0]:
        yield from _costliest(report["experts"])
    for title, parts in (("Worst experts", report["experts"]), ("Worst other tensors", changed)):
        if parts:
            yield ""
            yield title
            yield from _listing(parts)
