"""Times the whole expert layer."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from moeq import _core
from moeq._bench.cell import Cell, check, check_repeats, describe_tiles
from moeq._bench.shuffling import shuffle_rows
from moeq._bench.timing import Roofline, as_loaded, release_cached_memory, time_calls
from moeq._bench.workloads import Batch, Workload, pytorch_layer
from moeq._experts import quantize_experts
from moeq._torch import ops
from moeq._torch.modules import Experts

STAGES = ("sort", "gate/up", "rotate", "down", "combine")


def _layout_with(experts: Experts, count: int) -> str:
    return json.dumps(json.loads(experts._layout) | {"count": count})


def _runner(experts: Experts, *, reference: bool) -> Callable[..., torch.Tensor]:
    return partial(
        ops.run,
        blocks=experts.blocks,
        addresses=experts._addresses,
        layout=experts._layout,
        reference=reference,
    )


def schemes_in(scheme: str) -> list[str]:
    return scheme.split("+", 1)


def parts_of(workload: Workload, scheme: str) -> list[tuple[Workload, str]]:
    """`USUAL+WIDE` gives the last sixteenth of the experts the second scheme."""
    if len(names := schemes_in(scheme)) == 1:
        return [(workload, scheme)]
    if workload.experts < 2:
        raise _core.Error(f"{scheme}: found one expert, expected at least two")
    count = math.ceil(workload.experts / 16)
    counts = dict(zip(names, (workload.experts - count, count), strict=True))
    if len(counts) < 2:
        raise _core.Error(f"found {scheme}, expected two different schemes")
    return [(replace(workload, experts=n), name) for name, n in counts.items()]


class QuantizedLayer:
    """A workload's experts in one scheme, as copies of its distinct ones."""

    def __init__(self, workload: Workload, scheme: str, device: torch.device) -> None:
        gate_up, down = workload.distinct_weights(device)
        distinct = quantize_experts(gate_up.cpu(), down.cpu(), scheme)
        layout = _layout_with(distinct, workload.experts)
        self.experts = Experts(layout, torch.device("meta"), False)
        blocks = distinct.blocks.to(device).view(len(down), -1)
        self.experts.blocks = as_loaded(workload.replicate(blocks).flatten())


def _joined(parts: list[Experts]) -> Experts:
    if len(parts) == 1:
        return parts[0]
    layouts = [json.loads(part._layout) for part in parts]
    kinds = [index for index, layout in enumerate(layouts) for _ in range(layout["count"])]
    layout = layouts[0] | {
        "format_version": max(each["format_version"] for each in layouts),
        "kinds": [each["kinds"][0] for each in layouts],
        "count": len(kinds),
        "blocks": kinds,
    }
    experts = Experts(json.dumps(layout), torch.device("meta"), False)
    experts.blocks = as_loaded(torch.cat([part.blocks for part in parts]))
    return experts


def _evaluate(layout: str, block: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """One expert on the reference back end, which is all that the host holds."""
    own = Experts(layout, torch.device("cpu"), True)
    own.blocks.copy_(block)
    return _runner(own, reference=True)(x, torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1))


class CheckedLayer:
    """No two of its experts are alike, so that its check notices any wrong id."""

    def __init__(self, workload: Workload, scheme: str, device: torch.device) -> None:
        self.scheme = scheme
        parts = [QuantizedLayer(*part, device).experts for part in parts_of(workload, scheme)]
        self._layouts: list[str] = []
        for part in parts:
            count = json.loads(part._layout)["count"]
            shuffle_rows(part.blocks.view(count, -1), part._layout)
            self._layouts += [_layout_with(part, 1)] * count
        self.experts = _joined(parts)
        self.sizes = torch.tensor([ops.layer_of(layout).bytes for layout in self._layouts])
        self._blocks = self.experts.blocks.split(self.sizes.tolist())

    def reference(self, batch: Batch, rows: torch.Tensor) -> torch.Tensor:
        outputs = []
        inputs = (tensor[rows].cpu() for tensor in (batch.x, *batch.choices[-1]))
        for x, ids, weights in zip(*inputs, strict=True):
            each = [
                _evaluate(self._layouts[e], self._blocks[e], x[None].float()) for e in ids.tolist()
            ]
            outputs.append(weights @ torch.cat(each))
        return torch.stack(outputs)

    def floor(self, batch: Batch, roofline: Roofline) -> float:
        """The arithmetic counts at the usual experts' rate."""
        activations = ops.layer_of(self._layouts[0]).activations
        return roofline.microseconds(batch.bytes(self.sizes), batch.operations(), activations)

    def measure(self, batch: Batch, roofline: Roofline, *, stages: bool) -> Cell:
        workload, layout, x = batch.workload, self.experts._layout, batch.x
        calls = [partial(self.experts, x, *choice) for choice in batch.choices]
        timing = time_calls(calls, x.device)

        name = f"{self.scheme}, {workload.name}, {batch.routing} routing"
        distance = check(name, timing.output, self._layouts[0], partial(self.reference, batch))
        check_repeats(name, timing.output, calls[-1])

        return Cell(
            self.scheme,
            workload.name,
            len(x),
            timing.microseconds,
            self.floor(batch, roofline),
            None,
            distance,
            self._stages(batch, timing.microseconds) if stages and x.is_cuda else {},
            describe_tiles(layout, len(x), workload.top_k, x.device),
            batch.routing,
        )

    def _stages(self, batch: Batch, total: float) -> dict[str, float]:
        """What each stage adds to those before it. They overlap, so none is timed alone."""
        experts = self.experts
        layer, run = ops.layer_of(experts._layout), _runner(experts, reference=False)
        has_sort = layer.has_sort(len(batch.x), batch.workload.top_k, batch.x.device.index)
        # Without a sort, the first graph would be empty, which PyTorch warns of.
        ends = [0.0] if has_sort else [0.0, 0.0]
        for limit in range(len(ends), len(STAGES)):
            calls = [partial(run, batch.x, *choice, stage_limit=limit) for choice in batch.choices]
            ends.append(time_calls(calls, batch.x.device).microseconds)
        ends.append(total)
        return {stage: ends[i + 1] - ends[i] for i, stage in enumerate(STAGES)}


def time_pytorch(batches: Sequence[Batch]) -> list[float]:
    """Microseconds of the layer in bf16, for batches of one workload."""
    workload, device = batches[0].workload, batches[0].x.device
    gate_up, down = map(workload.replicate, workload.distinct_weights(device))
    layer = partial(pytorch_layer, gate_up, down)
    return [
        time_calls([partial(layer, b.x, *choice) for choice in b.choices], device).microseconds
        for b in batches
    ]


def expert_cells(
    workload: Workload,
    schemes: list[str],
    token_counts: list[int],
    routings: list[str],
    device: torch.device,
    roofline: Roofline,
    *,
    baseline: bool,
    stages: bool,
) -> Iterator[Cell]:
    batches = [Batch.random(workload, n, name, device) for name in routings for n in token_counts]
    plain_times = time_pytorch(batches) if baseline else [None] * len(batches)
    for scheme in schemes:
        release_cached_memory()
        layer = CheckedLayer(workload, scheme, device)
        for batch, plain in zip(batches, plain_times, strict=True):
            yield replace(layer.measure(batch, roofline, stages=stages), pytorch_microseconds=plain)
        del layer
