"""Times the whole expert layer."""

import statistics
from collections.abc import Iterator
from functools import partial

import torch

from moeq import _ops
from moeq._bench.cell import Cell, check, describe_tiles, has_8_bit_products
from moeq._bench.timing import Ceilings, time_calls
from moeq._bench.workloads import Workload, pytorch_layer
from moeq._modules import Experts, quantize_experts

STAGES = ("sort", "gate/up", "rotate", "down", "combine")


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
        workload, layout = self.workload, experts._layout
        timing = time_calls([partial(experts, self.x, *r) for r in self.routings], self.device)
        active = statistics.mean(ids.unique().numel() for ids, _ in self.routings)
        size = active * len(host_blocks) / workload.experts + 2 * self.x.nbytes
        inputs = (self.x, *self.routings[-1])
        return Cell(
            scheme,
            workload.name,
            self.tokens,
            timing.microseconds,
            ceilings.floor(size, workload.operations(self.tokens), has_8_bit_products(layout)),
            self.pytorch_microseconds,
            check(f"{scheme}, {workload.name}", timing.output, inputs, host_blocks, layout),
            self._stages(experts, timing.microseconds) if self.x.is_cuda else {},
            describe_tiles(layout, self.tokens, workload.top_k, self.device),
        )

    def _stages(self, experts: Experts, total: float) -> dict[str, float]:
        """What each kernel adds to those before it. They overlap, so none is timed alone."""
        run = partial(_ops.run, blocks=experts.blocks, layout=experts._layout, reference=False)
        ends = [0.0]
        for limit in range(1, len(STAGES)):
            calls = [
                partial(run, self.x, *routing, kernel_limit=limit) for routing in self.routings
            ]
            ends.append(time_calls(calls, self.device).microseconds)
        ends.append(total)
        return {stage: ends[i + 1] - ends[i] for i, stage in enumerate(STAGES)}


def expert_cells(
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
