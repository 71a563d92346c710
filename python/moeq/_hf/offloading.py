"""What transformers knows of a model that bears on a cache of its experts."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch

from moeq import _core
from moeq._torch import offload
from moeq._torch.offload import Offload

_TOP_K = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")


def _top_k(config: Any) -> int:
    """Some families have one for each layer."""
    found = (getattr(config.get_text_config(), key, None) for key in _TOP_K)
    return int(torch.tensor(next(filter(None, found), 1), device="cpu").max())


def cache_bytes(
    model: Any, experts: Mapping[str, _core.LayerSource], asked: Offload, device: torch.device
) -> int | None:
    """For a model that is built, but not loaded. None if its experts need no cache."""
    if (free := offload.free_bytes(device)) is None:
        asked.refuse("the CPU")
        return None
    dense = sum(
        tensor.nbytes
        for name, tensor in chain(model.named_parameters(), model.named_buffers())
        if name not in model.all_tied_weights_keys and name.rpartition(".")[0] not in experts
    )
    layouts = [source.layout for source in experts.values()]
    reserve = max(2 * 2**30, free // 10)
    return asked.cache_bytes(layouts, _top_k(model.config), dense, free, reserve)
