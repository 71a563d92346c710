"""Greedy decoding in fp32 on a CPU for many prompts that start alike, whose start is computed once.

All running prompts share one row of tokens. Each token attends to the common start and to its own
prompt apart, and the two results are weighted by their softmax sums. Only plain causal attention is
computed: no sliding window, sinks or capped scores.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from moeq._calibration.scored_windows import common_start

_attend_with_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@dataclass(eq=False)
class _Text:
    waiting: list[int]
    capacity: int
    cached: int = 0
    answer: list[int] = field(default_factory=list)
    caches: dict[torch.nn.Module, torch.Tensor] = field(default_factory=dict)

    def remember(self, layer: torch.nn.Module, new: torch.Tensor) -> torch.Tensor:
        """Takes the waiting tokens' [key and value, 1, heads, tokens, size], and gives all."""
        if layer not in self.caches:
            self.caches[layer] = new.new_empty(*new.shape[:3], self.capacity, new.shape[4])
        known = self.caches[layer][:, :, :, : self.cached + new.shape[3]]
        known[:, :, :, self.cached :] = new
        return known


def _attention(
    layer: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: None,
    *,
    scaling: float,
    texts: Sequence[_Text],
    start: _Text | None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    counts = [len(text.waiting) for text in texts]
    queries = query.split_with_sizes(counts, 2)
    keys_and_values = torch.stack([key, value]).split_with_sizes(counts, 3)
    attended = [
        _attend_with_sums(own, *text.remember(layer, new), is_causal=not text.cached, scale=scaling)
        for text, own, new in zip(texts, queries, keys_and_values, strict=True)
    ]
    y, log_sum = (torch.cat(column, dim=2) for column in zip(*attended, strict=True))
    if start:
        from_start, its_log_sum = _attend_with_sums(query, *start.caches[layer], scale=scaling)
        share = (its_log_sum - log_sum).sigmoid()[..., None]
        y = y.lerp(from_start, share)
    return y.transpose(1, 2), None


def _next_tokens(model: Any, texts: Sequence[_Text], start: _Text | None) -> list[int]:
    before = start.cached if start else 0
    positions = [before + text.cached + i for text in texts for i in range(len(text.waiting))]
    logits = model(
        input_ids=torch.tensor([[token for text in texts for token in text.waiting]]),
        position_ids=torch.tensor([positions]),
        logits_to_keep=torch.tensor([len(text.waiting) for text in texts]).cumsum(0) - 1,
        use_cache=False,
        texts=texts,
        start=start,
    ).logits
    for text in texts:
        text.cached += len(text.waiting)
    tokens: list[int] = logits[0].argmax(dim=1).tolist()
    return tokens


@torch.no_grad()
def answer_all(
    model: Any,
    prompts: Sequence[list[int]],
    max_tokens: int,
    is_complete: Callable[[list[int]], bool],
    batch: int = 128,
) -> list[list[int]]:
    """The model keeps this module's attention."""
    transformers.AttentionInterface.register("shared_start", _attention)
    model.set_attn_implementation("shared_start")
    common = prompts[0][: min(common_start(prompts[0], prompt[:-1]) for prompt in prompts)]
    start = _Text(common, len(common)) if common else None
    if start:
        _next_tokens(model, [start], None)
    texts = [_Text(each[len(common) :], len(each) - len(common) + max_tokens) for each in prompts]
    queue = deque(texts)
    running: list[_Text] = []
    while queue or running:
        while queue and len(running) < batch:
            running.append(queue.popleft())
        for text, token in zip([*running], _next_tokens(model, running, start), strict=True):
            text.waiting = [token]
            text.answer.append(token)
            if len(text.answer) == max_tokens or is_complete(text.answer):
                text.caches.clear()
                running.remove(text)
    return [text.answer for text in texts]
