"""moeq's layers have no derivative. PyTorch would take one that is left out for zero."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from moeq import _core

_REFUSAL = "moeq's layers are for inference, and have no gradient, in forward or in reverse mode"


class _RefuseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, *arguments: Any) -> Any:
        return function(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise _core.Error(_REFUSAL)


def _is_recorded(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def may_need_derivatives(tensors: Sequence[torch.Tensor]) -> bool:
    # Neither no_grad nor requires_grad has a say in forward mode.
    return forward_ad._current_level >= 0 or _is_recorded(tensors)


def without_derivatives(function: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    """Refuses a derivative that is asked for now, and arranges to refuse a backward pass."""
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    duals = map(forward_ad.unpack_dual, tensors)
    if any(dual.tangent is not None for dual in duals):
        raise _core.Error(_REFUSAL)
    if not _is_recorded(tensors):
        return function(*arguments)
    if torch._C._are_functorch_transforms_active():
        raise _core.Error(_REFUSAL)
    y: torch.Tensor = _RefuseBackward.apply(function, *arguments)
    return y
