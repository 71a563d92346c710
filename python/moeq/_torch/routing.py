"""A router's top k as one kernel, and its logits for a few tokens."""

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
    shared_experts: int = 0
    shared_weight: float = 1.0


def _empty(logits: Any, *arguments: Any) -> Any:
    top_k, weight_type, id_type, *rule = arguments[3:]
    shape = logits.shape[0], top_k + Rule(*rule).shared_experts
    return logits.new_empty(shape, dtype=weight_type), logits.new_empty(shape, dtype=id_type)


def _run(*arguments: Any) -> Any:
    weights, ids = _empty(*arguments)
    follow_thread_setting()
    logits, biases, shared_logits, is_padding = (
        t if t is None else t.contiguous() for t in arguments[:4]
    )
    is_padding = is_padding if is_padding is None else is_padding.view(torch.uint8)
    _core.choose_experts(logits, biases, shared_logits, is_padding, ids, weights, *arguments[7:])
    return weights, ids


_library = torch.library.Library("moeq", "FRAGMENT")
_library.define(
    "choose_experts(Tensor logits, Tensor? biases, Tensor? shared_logits, Tensor? is_padding, "
    "int top_k, ScalarType weight_type, ScalarType id_type, bool is_sigmoid, int groups, "
    "int kept_groups, bool normalizes, float least_sum, float factor, int shared_experts, "
    "float shared_weight) -> (Tensor, Tensor)"
)
torch.library.register_fake("moeq::choose_experts", _empty, lib=_library)
for _device in ("CPU", "CUDA"):
    _library.impl("choose_experts", _run, _device)


def choose_experts(
    logits: torch.Tensor,
    biases: torch.Tensor | None,
    top_k: int,
    dtype: torch.dtype,
    rule: Rule,
    *,
    shared_logits: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
    id_type: torch.dtype = torch.int64,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights, in `dtype`, and the ids, as in src/moe/router.hpp. There is no derivative."""
    run = torch.ops.moeq.choose_experts.default if ops.needs_dispatcher((logits,)) else _run
    weights, ids = run(logits, biases, shared_logits, is_padding, top_k, dtype, id_type, *rule)
    return weights, ids


def compute_logits(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`linear`, which for a few tokens on a GPU takes a third of its time. It has no derivative."""
    x, weight = x.contiguous(), weight.detach().contiguous()
    if ops.needs_dispatcher((x,)) or not _core.can_compute_logits(x, weight):
        return torch.nn.functional.linear(x, weight)
    logits = x.new_empty(len(x), len(weight))
    _core.compute_logits(x, weight, logits)
    return logits
