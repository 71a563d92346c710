"""A router's top k as one kernel."""

from typing import Any, NamedTuple

import torch

from moeq import _core
from moeq._torch import ops
from moeq._torch.devices import follow_thread_setting


class Rule(NamedTuple):
    """As RoutingRule in src/routing/choose_experts.hpp."""

    is_sigmoid: bool = False
    groups: int = 1
    kept_groups: int = 1
    normalizes: bool = True
    least_sum: float = 0.0
    factor: float = 1.0


def _empty(logits: Any, biases: Any, top_k: int, dtype: torch.dtype, *rule: Any) -> Any:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=dtype), logits.new_empty(shape, dtype=torch.int64)


def _run(logits: Any, biases: Any, top_k: int, dtype: torch.dtype, *rule: Any) -> Any:
    weights, ids = _empty(logits, biases, top_k, dtype)
    follow_thread_setting()
    biases = None if biases is None else biases.contiguous()
    _core.choose_experts(logits.contiguous(), biases, ids, weights, *rule)
    return weights, ids


_library = torch.library.Library("moeq", "FRAGMENT")
_library.define(
    "choose_experts(Tensor logits, Tensor? biases, int top_k, ScalarType dtype, bool is_sigmoid, "
    "int groups, int kept_groups, bool normalizes, float least_sum, float factor) "
    "-> (Tensor, Tensor)"
)
torch.library.register_fake("moeq::choose_experts", _empty, lib=_library)
for _device in ("CPU", "CUDA"):
    _library.impl("choose_experts", _run, _device)


def choose_experts(
    logits: torch.Tensor, biases: torch.Tensor | None, top_k: int, dtype: torch.dtype, rule: Rule
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights, in `dtype`, and the ids. There is no derivative."""
    run = torch.ops.moeq.choose_experts.default if ops.needs_dispatcher((logits,)) else _run
    weights, ids = run(logits, biases, top_k, dtype, *rule)
    return weights, ids
