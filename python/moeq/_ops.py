"""The PyTorch operators. They hold no state: a layer is its blocks and its layout string."""

from functools import cache

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined, unused-ignore]

from moeq import _core

_ALL_KERNELS = 2**31 - 1

_library = torch.library.Library("moeq", "DEF")
_library.define(
    "experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor blocks, str layout, "
    "bool reference) -> Tensor"
)
_library.define("linear(Tensor x, Tensor blocks, str layout, bool reference) -> Tensor")


@cache
def layer_of(layout: str) -> _core.Layer:
    return _core.Layer(layout)


def export(tensor: torch.Tensor | None) -> object:
    return None if tensor is None else to_dlpack(tensor.contiguous())


def run(
    x: torch.Tensor,
    topk_ids: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    blocks: torch.Tensor,
    layout: str,
    reference: bool,
    kernel_limit: int = _ALL_KERNELS,
) -> torch.Tensor:
    if reference and blocks.is_cuda and x.device == blocks.device:
        ids, weights = (None if t is None else t.cpu() for t in (topk_ids, topk_weights))
        return run(x.cpu(), ids, weights, blocks.cpu(), layout, True).to(x.device)

    layer = layer_of(layout)
    y = _empty_output(x, layout)
    workspace, stream = None, 0
    if blocks.is_cuda:
        # PyTorch's allocator hands every layer on a stream the same memory, under capture too.
        slots = y.shape[0] if topk_ids is None else topk_ids.numel()
        workspace = blocks.new_empty(layer.workspace_bytes(slots, x.dtype == torch.float32))
        stream = torch.cuda.current_stream(blocks.device).cuda_stream
    layer.run(
        export(x),
        export(topk_ids),
        export(topk_weights),
        export(y),
        export(blocks),
        export(workspace),
        stream,
        reference,
        kernel_limit,
    )
    return y


def _empty_output(x: torch.Tensor, layout: str) -> torch.Tensor:
    return x.new_empty((x.shape[0] if x.dim() else 0, layer_of(layout).outputs))


def _linear(x: torch.Tensor, blocks: torch.Tensor, layout: str, reference: bool) -> torch.Tensor:
    return run(x, None, None, blocks, layout, reference)


for _device in ("CPU", "CUDA"):
    _library.impl("experts", run, _device)
    _library.impl("linear", _linear, _device)


@torch.library.register_fake("moeq::experts", lib=_library)
def _experts_shape(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    blocks: torch.Tensor,
    layout: str,
    reference: bool,
) -> torch.Tensor:
    return _empty_output(x, layout)


@torch.library.register_fake("moeq::linear", lib=_library)
def _linear_shape(
    x: torch.Tensor, blocks: torch.Tensor, layout: str, reference: bool
) -> torch.Tensor:
    return _empty_output(x, layout)
