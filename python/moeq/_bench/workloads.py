"""The benchmark's layers and inputs, and the PyTorch layer that they are held against."""

from dataclasses import dataclass

import torch
from torch.nn.functional import silu

from moeq import _core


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
                f"--model: found {text!r}, expected {', '.join(MODELS)}, dense "
                "or HIDDEN,SIZE,EXPERTS,TOP_K"
            )
        return Workload(text, *numbers)

    def random_weights(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        def matrices(rows: int, columns: int) -> torch.Tensor:
            empty = torch.empty(self.experts, rows, columns, dtype=torch.bfloat16, device=device)
            return empty.normal_(std=columns**-0.5)

        return matrices(2 * self.size, self.hidden), matrices(self.hidden, self.size)

    def random_routing(
        self, tokens: int, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits, ids = torch.randn(tokens, self.experts, device=device).topk(self.top_k)
        return ids.int(), logits.softmax(dim=1)

    def operations(self, tokens: int) -> int:
        return 2 * tokens * self.top_k * 3 * self.hidden * self.size


MODELS = {
    "qwen3-30b": (2048, 768, 128, 8),
    "qwen3-235b": (4096, 1536, 128, 8),
    "ernie-300b": (8192, 3584, 64, 8),
}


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
