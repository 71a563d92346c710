"""MoE blocks that do not call their experts as `experts(x, topk_ids, topk_weights)`."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch


def _llama4(block: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """transformers sends every token to every expert, with a weight of zero for most."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    ids = logits.topk(block.top_k).indices
    return block.shared_expert(x) + block.experts(x, ids, scores.gather(1, ids)), logits


_FORWARDS = {"Llama4TextMoe": _llama4}


def adapt_callers(model: Any, experts: Iterable[str]) -> None:
    for name in experts:
        block = model.get_submodule(name.rpartition(".")[0])
        if forward := _FORWARDS.get(type(block).__name__):
            block.forward = partial(forward, block)
