"""Which of the tokens that a transformers model is given are padding."""

from collections.abc import Mapping
from typing import Any

import torch


def masked_tokens(tokens: torch.Tensor | None, mask: object) -> torch.Tensor | None:
    """`tokens` are ids or embeddings. The mask may cover a cache too, which comes before them."""
    if tokens is None or not isinstance(mask, torch.Tensor) or mask.dim() != 2:
        return None
    (batch, length), is_padding = tokens.shape[:2], mask == 0
    if len(mask) != batch or mask.shape[1] < length:
        return None
    return is_padding[:, mask.shape[1] - length :].flatten()


def tokens_of(arguments: tuple[Any, ...], named: Mapping[str, Any]) -> torch.Tensor | None:
    given = (*arguments[:1], named.get("input_ids"), named.get("inputs_embeds"))
    return next((tokens for tokens in given if tokens is not None), None)


def filler_of(model: Any, named: Mapping[str, Any]) -> int | None:
    """The token that `generate`, with these arguments, gives a sequence that has ended."""
    configs = named.get("generation_config"), model.generation_config
    for key in ("pad_token_id", "eos_token_id"):
        for value in (named.get(key), *(getattr(config, key, None) for config in configs)):
            if value is not None:
                return int(torch.as_tensor(value).flatten()[0])
    return None
