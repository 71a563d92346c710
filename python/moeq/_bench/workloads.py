"""The benchmark's layers and inputs, and the PyTorch layer that they are held against."""

import statistics
from dataclasses import dataclass

import torch
from torch.nn.functional import silu

from moeq import _core

TARGET_MODELS = {
    "qwen3-30b": (2048, 768, 128, 8),
    "qwen3-235b": (4096, 1536, 128, 8),
    "ernie-300b": (8192, 3584, 64, 8),
}
TARGET_TOKENS = [1, 16, 128, 1024, 8192]

# Shapes and counts that no kernel was tuned for.
CLIFF_MODELS = {
    "mixtral-8x7b": (4096, 14336, 8, 2),
    "qwen3-next-80b": (2048, 512, 512, 10),
    "deepseek-v3": (7168, 2048, 256, 8),
    "deepseek-v3-tp8": (7168, 256, 256, 8),  # One of eight tensor-parallel ranks.
    "deepseek-v2-lite": (2048, 1408, 64, 6),
    "gpt-oss-120b": (2880, 2880, 128, 4),
}
CLIFF_TOKENS = [3, 48, 300, 3000]

# What one rank of a server runs under tensor parallelism.
SHARD_MODELS = {
    "qwen3-30b-tp2": (2048, 384, 128, 8),
    "qwen3-235b-tp4": (4096, 384, 128, 8),
    "deepseek-v3-tp8": CLIFF_MODELS["deepseek-v3-tp8"],
}

MODELS = TARGET_MODELS | CLIFF_MODELS | SHARD_MODELS

# Quantizing them all would take most of a run.
_DISTINCT_EXPERTS = 3
# Below these, a matrix has under 8 rows of tiles, which have too few orders to tell copies apart.
_LEAST_SIZE_TO_COPY, _LEAST_HIDDEN_TO_COPY = 256, 512


@dataclass(frozen=True)
class Workload:
    name: str
    hidden: int
    size: int
    experts: int
    top_k: int

    @staticmethod
    def parse(text: str) -> "Workload":
        if text in MODELS:
            return Workload(text, *MODELS[text])
        numbers = [int(part) if part.isdecimal() else 0 for part in text.split(",")]
        if len(numbers) != 4 or min(numbers) < 1 or numbers[3] > numbers[2]:
            raise _core.Error(
                f"--model: found {text!r}, expected {', '.join(MODELS)}, dense, host, offload "
                "or HIDDEN,SIZE,EXPERTS,TOP_K"
            )
        return Workload(text, *numbers)

    def distinct_weights(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """gate_up and down of the few experts that `replicate` makes a layer of."""
        generator = torch.Generator(device).manual_seed(0)
        is_small = self.size < _LEAST_SIZE_TO_COPY or self.hidden < _LEAST_HIDDEN_TO_COPY
        count = self.experts if is_small else min(self.experts, _DISTINCT_EXPERTS)

        def matrices(rows: int, columns: int) -> torch.Tensor:
            empty = torch.empty(count, rows, columns, dtype=torch.bfloat16, device=device)
            return empty.normal_(std=columns**-0.5, generator=generator)

        return matrices(2 * self.size, self.hidden), matrices(self.hidden, self.size)

    def replicate(self, distinct: torch.Tensor) -> torch.Tensor:
        """Expert e is a copy of e modulo their number, in memory of its own."""
        return torch.stack([distinct[e % len(distinct)] for e in range(self.experts)])


@dataclass(frozen=True)
class Batch:
    """One input, with enough routings to keep the weights out of the cache."""

    workload: Workload
    routing: str
    x: torch.Tensor
    choices: list[tuple[torch.Tensor, torch.Tensor]]  # topk_ids and topk_weights.

    @staticmethod
    def random(workload: Workload, tokens: int, routing: str, device: torch.device) -> "Batch":
        """The same arguments give the same batch, so every contender can make its own."""
        generator = torch.Generator(device).manual_seed(tokens)
        shape = (tokens, workload.experts)

        def choose() -> tuple[torch.Tensor, torch.Tensor]:
            logits = torch.randn(shape, device=device, generator=generator)
            scores = logits
            if routing == "zipf":
                # The first k to finish a race of exponential times are a draw without replacement.
                ranks = 1 + torch.randperm(workload.experts, device=device, generator=generator)
                scores = -ranks * torch.empty_like(logits).exponential_(generator=generator)
            ids = scores.topk(workload.top_k).indices
            return ids.int(), logits.gather(1, ids).softmax(dim=1)

        x = torch.randn(tokens, workload.hidden, device=device, generator=generator).bfloat16()
        return Batch(workload, routing, x, [choose() for _ in range(16 if tokens <= 16 else 2)])

    def bytes(self, of_experts: torch.Tensor) -> float:
        """Of the active experts, the input and the output."""
        active = statistics.fmean(
            int(of_experts[ids.unique().cpu()].sum()) for ids, _ in self.choices
        )
        return active + 2 * self.x.nbytes

    def operations(self) -> int:
        return 2 * self.x.numel() * self.workload.top_k * 3 * self.workload.size


def pytorch_layer(
    gate_up: torch.Tensor,
    down: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """The whole layer in bf16: grouped GEMMs, with eager sort, gather and sum."""
    tokens, top_k = ids.shape
    sorted_ids, order = ids.flatten().sort()
    experts = torch.arange(gate_up.shape[0], dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // top_k], gate_up.mT, offs=ends).chunk(2, dim=1)
    rows = torch._grouped_mm(silu(gate) * up, down.mT, offs=ends)
    by_slot = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, -1)
    return torch.bmm(weights.to(x.dtype).unsqueeze(1), by_slot).squeeze(1)
