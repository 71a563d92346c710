"""Humming's two GEMMs of an expert layer, alone, on input that is already sorted and quantized."""

import json
from functools import partial
from typing import Any

import torch
from humming.config import GemmType
from humming.forward import humming_forward
from humming.kernel.humming import HummingKernel
from humming.ops import get_stream_k_locks_numel
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.testing.data import generate_moe_tensors
from humming.transform import prepare_layer_config, transform_humming_tensors
from humming.tune import get_heuristics_config
from humming.tune.sm8x import Sm80Heuristics
from humming_formats import FORMATS, MODES, Mode, Quantized
from moeq import _core
from moeq._bench.cell import sample_rows, worst_distance
from moeq._bench.timing import Call, time_calls
from moeq._bench.workloads import Batch, Workload

# Both sides multiply the same codes. What is left is the rounding of the output and of split sums,
# and the FP8 tensor cores' short accumulator. Another expert's weights would be at about 1.4.
_DISTANCE_BOUND = 0.03


class _Gemm:
    """One projection of every expert, as Humming describes it."""

    def __init__(self, workload: Workload, scheme: str, is_down: bool) -> None:
        self.workload, self.format, self.is_down = workload, FORMATS[scheme], is_down
        hidden, size = workload.hidden, workload.size
        self.rows, self.columns = (hidden, size) if is_down else (2 * size, hidden)
        self.config = prepare_layer_config(
            self.rows,
            self.columns,
            HummingWeightSchema(**self.format.weight_schema),
            HummingInputSchema(**self.format.input_schema),
            workload.experts,
            torch_dtype=torch.bfloat16,
        )

    def tuning(self, tokens: int, mode: Mode) -> dict[str, Any]:
        """Humming's own choice: the entry that its table of all sizes has for this one."""
        slots = tokens * self.workload.top_k
        if _core.gpu_family(0) == "sm80" and torch.cuda.get_device_capability(0) == (9, 0):
            # Beside moeq's forced kernels, what Humming would take on an A100.
            tuning = Sm80Heuristics.get_config(
                self.config, slots, gemm_type=GemmType(mode.gemm_type)
            )
            return dict(tuning) | {"mma_type": "mma", "use_pdl": True}
        return dict(get_heuristics_config(self.config, slots, **vars(mode)))


def compile_kernel(workload: Workload, scheme: str, is_down: bool, tokens: int, mode: str) -> None:
    """Leaves one kernel in Humming's cache on disk. Its first call would compile all sizes."""
    gemm = _Gemm(workload, scheme, is_down)
    tuning = gemm.tuning(tokens, MODES[mode])
    HummingKernel.prepare_kernels(
        gemm.config.to_str(), json.dumps(vars(MODES[mode])), json.dumps(tuning)
    )


class _LoadedGemm(_Gemm):
    def __init__(
        self, workload: Workload, scheme: str, is_down: bool, device: torch.device
    ) -> None:
        super().__init__(workload, scheme, is_down)
        self.weights = [
            self.format.quantize_weight(
                torch.randn(self.rows, self.columns, device=device) * self.columns**-0.5
            )
            for _ in range(workload.experts)
        ]
        stored = {
            "weight": torch.stack([self.format.pack(weight) for weight in self.weights]),
            "weight_scale": torch.stack([weight.scales for weight in self.weights]),
        }
        self.tensors = transform_humming_tensors(self.config, stored)
        self.locks = torch.zeros(get_stream_k_locks_numel(), dtype=torch.int32, device=device)


class _Product:
    """One GEMM's operands for one batch."""

    def __init__(self, gemm: _LoadedGemm, batch: Batch, mode: Mode) -> None:
        self.gemm, self.mode = gemm, mode
        self.tuning = gemm.tuning(len(batch.x), mode)
        self.indexed = mode.gemm_type == "indexed"
        slots, device = len(batch.x) * batch.workload.top_k, batch.x.device
        # Only the indexed gate/up GEMM gathers its tokens. The others have a row for each slot.
        self.slots_per_row = batch.workload.top_k if self.indexed and not gemm.is_down else 1
        values = torch.randn(slots // self.slots_per_row, gemm.columns, device=device)
        self.input = gemm.format.quantize_input(values)
        # A row that the kernel leaves out stays NaN.
        self.output = torch.full((slots, gemm.rows), torch.nan, dtype=torch.bfloat16, device=device)
        self.scales = self.input.scales if gemm.format.inputs else None
        if mode.use_m_major_input_scale:
            self.scales = torch.nn.functional.pad(self.input.scales.T, (0, -slots % 4)).contiguous()

    def call(self, ids: torch.Tensor) -> Call:
        gemm = self.gemm
        _, offsets, sorted_slots, tile_experts, padded_count = generate_moe_tensors(
            ids, gemm.workload.experts, self.mode.gemm_type, self.tuning["block_shape"][0]
        )
        return partial(
            humming_forward,
            gemm.config,
            inputs=self.input.codes,
            input_scale=self.scales,
            outputs=self.output,
            sorted_ids=sorted_slots,
            expert_ids=tile_experts,
            num_tokens_padded=padded_count,
            expert_layout=offsets,
            locks=gemm.locks,
            top_k=self.slots_per_row,
            compute_config=json.dumps(vars(self.mode)),
            tuning_config=json.dumps(self.tuning),
            **gemm.tensors,
        )

    def distance(self, ids: torch.Tensor) -> float:
        """Of a few rows of the output from the plain product of the dequantized operands."""
        experts = ids.flatten() if self.indexed else ids.flatten().sort().values
        rows = sample_rows(len(self.output))
        expected = []
        for row in rows.tolist():
            source = slice(row // self.slots_per_row, row // self.slots_per_row + 1)
            x = Quantized(self.input.codes[source], self.input.scales[source]).values()
            expected.append(x @ self.gemm.weights[int(experts[row])].values().T)
        return worst_distance(self.output, rows, torch.cat(expected))


class HummingLayer:
    def __init__(self, workload: Workload, scheme: str, device: torch.device) -> None:
        self._gemms = [_LoadedGemm(workload, scheme, is_down, device) for is_down in (False, True)]

    def measure(self, batch: Batch, mode: str) -> dict[str, Any]:
        gate_up, down = products = [_Product(gemm, batch, MODES[mode]) for gemm in self._gemms]

        def both(first: Call, second: Call) -> torch.Tensor:
            first()
            return second()

        calls = [partial(both, gate_up.call(ids), down.call(ids)) for ids, _ in batch.choices]
        timing = time_calls(calls, batch.x.device)
        distances = [product.distance(batch.choices[-1][0]) for product in products]
        if not all(distance <= _DISTANCE_BOUND for distance in distances):
            raise ValueError(
                f"found gate/up and down at distances of {distances[0]:.3g} and {distances[1]:.3g} "
                f"from the plain product, expected at most {_DISTANCE_BOUND}"
            )
        return {
            "microseconds": timing.microseconds,
            "distance": max(distances),
            "tiles": ", ".join("x".join(map(str, p.tuning["block_shape"])) for p in products),
        }
