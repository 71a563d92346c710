"""Times the whole expert layer."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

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


class QuantizedLayer:
    """A workload's experts in one scheme, as copies of its distinct ones."""

    def __init__(self, workload: Workload, scheme: str, device: torch.device) -> None:
        self.scheme = scheme
        gate_up, down = workload.distinct_weights(device)
        distinct = quantize_experts(gate_up.cpu(), down.cpu(), scheme)
        layout = _layout_with(distinct, workload.experts)
        self.experts = Experts(layout, torch.device("meta"), False)
        blocks = distinct.blocks.to(device).view(len(down), -1)
        self.experts.blocks = as_loaded(workload.replicate(blocks).flatten())


class CheckedLayer(QuantizedLayer):
    """No two of its experts are alike, so that its check notices any wrong id."""

    def __init__(self, workload: Workload, scheme: str, device: torch.device) -> None:
        super().__init__(workload, scheme, device)
        self._blocks = self.experts.blocks.view(workload.experts, -1)
        shuffle_rows(self._blocks, self.experts._layout)

    def reference(self, batch: Batch, rows: torch.Tensor) -> torch.Tensor:
        """Each token meets a layer of its own experts only, which is all that the host holds."""
        top_k = batch.workload.top_k
        own = Experts(_layout_with(self.experts, top_k), torch.device("cpu"), reference=True)
        in_order = torch.arange(top_k)[None]
        chosen = own.blocks.view(top_k, -1)
        outputs = []
        inputs = (tensor[rows].cpu().split(1) for tensor in (batch.x, *batch.choices[-1]))
        for x, ids, weights in zip(*inputs, strict=True):
            for block, expert in zip(chosen, ids[0].tolist(), strict=True):
                block.copy_(self._blocks[expert])
            outputs.append(_runner(own, reference=True)(x.float(), in_order, weights))
        return torch.cat(outputs)

    def measure(self, batch: Batch, roofline: Roofline, *, stages: bool) -> Cell:
        workload, layout, x = batch.workload, self.experts._layout, batch.x
        calls = [partial(self.experts, x, *choice) for choice in batch.choices]
        timing = time_calls(calls, x.device)

        name = f"{self.scheme}, {workload.name}, {batch.routing} routing"
        distance = check(name, timing.output, layout, partial(self.reference, batch))
        check_repeats(name, timing.output, calls[-1])

        size = batch.bytes(len(self.experts.blocks) // workload.experts)
        return Cell(
            self.scheme,
            workload.name,
            len(x),
            timing.microseconds,
            roofline.microseconds(size, batch.operations(), ops.layer_of(layout).activations),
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
