"""Runs a block's shared expert as one more of its experts, in the same kernels."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import silu

from moeq import _core
from moeq._hf.routers import Shared, is_known, route_with
from moeq._torch import ops

_NAMES = ("shared_experts", "shared_expert")
_GATE = "shared_expert_gate"


class BlockWithShared(torch.nn.Module):
    def __init__(self, block: Any, shared_experts: int) -> None:
        super().__init__()
        self.gate, self.experts = block.gate, block.experts
        self.shared_expert_gate = getattr(block, _GATE, None)
        self._shared_experts = shared_experts

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        x, gate = hidden_states.flatten(0, -2), self.shared_expert_gate
        shared = Shared(self._shared_experts, None if gate is None else gate(x)[:, 0])
        _, weights, ids = route_with(self.gate, x, shared)
        y: torch.Tensor = self.experts(x, ids, weights)
        return y.view(hidden_states.shape)


def _gives(
    module: Any, parts: dict[str, Callable[..., Any]], x: torch.Tensor, expected: torch.Tensor
) -> bool:
    """Whether the module's own code gives that, with these in the place of all that has weights."""
    if any(name.partition(".")[0] not in parts for name in module.state_dict()):
        return False
    probe = copy.copy(module)
    vars(probe).update(parts)
    try:
        found = type(module).forward(probe, x)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
    return (
        isinstance(found, torch.Tensor)
        and found.shape == x.shape
        and torch.allclose(found, expected)
    )


def _adds_swiglu(block: Any, name: str, hidden: int) -> bool:
    """Families scale, clamp and normalize in many ways, which only their code can tell."""
    x = torch.linspace(-1e3, 1e3, 2 * hidden, dtype=torch.float32, device="cpu").view(1, 2, hidden)
    projections: dict[str, Callable[..., Any]] = {
        "gate_proj": torch.neg,
        "up_proj": torch.clone,
        "down_proj": torch.neg,
    }
    weights = x[0, :, :1].cos()
    parts: dict[str, Callable[..., Any]] = {
        "gate": lambda _: (None, weights, weights.long()),
        "experts": lambda rows, _, given: rows * given,
        name: torch.square,
        _GATE: lambda rows: rows[..., -1:].sin(),
    }
    share = parts[_GATE](x).sigmoid() if hasattr(block, _GATE) else 1
    return _gives(getattr(block, name), projections, x, -silu(-x) * x) and _gives(
        block, parts, x, x * weights + share * x.square()
    )


def fuse(
    model: Any, experts: str, checkpoint: _core.Model, layer: int
) -> tuple[_core.LayerSource, str] | None:
    """Replaces the block around the module `experts`, in a model that is built but not loaded.

    Returns what they must now hold, and the stored name of the module that is gone. A block without
    a shared expert that can join them stays as it is.
    """
    path = experts.rpartition(".")[0]
    block, routed = model.get_submodule(path), checkpoint.experts(layer)
    name = next((each for each in _NAMES if getattr(block, each, None) is not None), None)
    if name is None or not is_known(getattr(block, "gate", None)):
        return None
    stored = f"{checkpoint.expert_name(layer, 0).rpartition('.experts.')[0]}.{name}"
    source = routed.with_shared(checkpoint, stored)
    if source is None or not _adds_swiglu(block, name, ops.layer_of(routed.layout).inputs):
        return None
    model.set_submodule(path, BlockWithShared(block, ops.layer_of(source.layout).shared_experts))
    return source, stored
