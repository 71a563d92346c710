"""Runs what a checkpoint declares on moeq's kernels, holding one expert at a time."""

from dataclasses import dataclass

import torch

from moeq import _core
from moeq._calibration.float_expert import FloatExpert, routed_to
from moeq._torch import ops
from moeq._torch.devices import kernels_device
from moeq._torch.modules import Experts, Linear, PackedModule


@dataclass
class Call:
    """Of one layer's experts."""

    layer: int
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def _run(module: PackedModule, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
    device = module.blocks.device
    ids, weights = [tensor.to(device) for tensor in routing] or (None, None)
    addresses = module._addresses if isinstance(module, Experts) else None
    y = ops.run(
        x.to(device),
        ids,
        weights,
        module.blocks,
        addresses,
        module._layout,
        False,
        without_terms=True,
    )
    return y.to(x.device)


def read_linear(checkpoint: _core.Model, module: str, device: torch.device) -> Linear:
    source = checkpoint.linear(module)
    return Linear(source.layout, kernels_device(device), False)._read(source)


def run_linear(linear: Linear, x: torch.Tensor) -> torch.Tensor:
    return _run(linear, x)


def run_experts(checkpoint: _core.Model, call: Call, *, as_floats: bool = False) -> torch.Tensor:
    """Float experts are PyTorch's work, since the kernels would round their inputs to 16 bits."""
    y, layer = torch.zeros_like(call.x), None
    for expert in range(checkpoint.num_experts):
        tokens, weights = routed_to(expert, call.ids, call.weights)
        if not len(tokens):
            continue
        block, x = checkpoint.expert_block(call.layer, expert), call.x[tokens]
        if as_floats or not any(matrix.is_quantized for matrix in block.matrices):
            y.index_add_(0, tokens, FloatExpert.read(block, x.device)(x, weights))
            continue
        layer = layer or checkpoint.experts(call.layer)
        source = layer.subset([expert])
        module = Experts(source.layout, kernels_device(x.device), False)._read(source)
        y.index_add_(0, tokens, _run(module, x, tokens.new_zeros(len(tokens), 1), weights))
    return y
