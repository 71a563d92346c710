"""Quantized layers as PyTorch modules."""

from functools import partial
from typing import Any, Self

import torch

from moeq import _core
from moeq._torch import ops
from moeq._torch.derivatives import may_need_derivatives
from moeq._torch.devices import check_device, follow_thread_setting, wait_for


def is_reference(backend: str) -> bool:
    if backend not in ("auto", "reference"):
        raise _core.Error(f"backend: found {backend!r}, expected 'auto' or 'reference'")
    return backend == "reference"


def _describe(layout: str) -> str:
    layer = ops.layer_of(layout)
    return f"{layer.experts} x ({layer.inputs} -> {layer.outputs}), {' + '.join(layer.schemes)}"


def placed_in(out: torch.Tensor | None, y: torch.Tensor) -> torch.Tensor:
    if out is None or out is y:
        return y
    # copy_ would broadcast and convert.
    if (out.shape, out.dtype, out.device) != (y.shape, y.dtype, y.device):
        found, expected = (f"{t.dtype} {[*t.shape]} on {t.device}" for t in (out, y))
        raise _core.Error(f"out: found {found}, expected {expected}")
    return out.copy_(y)


def _without_table(blocks: torch.Tensor, layer: _core.Layer) -> torch.Tensor:
    """In version 0.1.0, the blocks of a mixed layer ended in 16 bytes for each expert's address."""
    has_table = layer.is_mixed and blocks.shape == (layer.bytes + 16 * layer.experts,)
    return blocks[: layer.bytes] if has_table else blocks


# The compiler would trace the backward pass at once, and so meet its refusal.
@torch.compiler.disable
def _run_outside_graph(operator: Any, *arguments: Any) -> Any:
    return operator(*arguments)


def dispatch(
    operator: Any, function: Any, inputs: tuple[Any, ...], weights: tuple[Any, ...], *settings: Any
) -> torch.Tensor:
    """`function` is what the operator is implemented by."""
    tensors = (*inputs, *weights)
    y: torch.Tensor
    if may_need_derivatives(inputs):
        y = _run_outside_graph(operator, *tensors, *settings)
    else:
        y = (operator if ops.needs_dispatcher(tensors) else function)(*tensors, *settings)
    return y


def routed_inputs(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """As the kernels take them."""
    if expert_map is not None:
        dispatches = ops.needs_dispatcher((topk_ids, expert_map))
        topk_ids = (ops.map_ids if dispatches else ops.run_map_ids)(topk_ids, expert_map)
    return (
        x,
        topk_ids,
        topk_weights.float() if topk_weights.dtype == torch.float64 else topk_weights,
    )


class PackedModule(torch.nn.Module):
    """All that is derived from the weights lies in `blocks`, the same bytes on every device."""

    blocks: torch.Tensor

    def __init__(self, layout: str, device: torch.device, reference: bool) -> None:
        super().__init__()
        self._layout = layout
        self._reference = reference
        blocks = torch.empty(ops.layer_of(layout).bytes, dtype=torch.uint8, device=device)
        # Until it is read, no loader should look for it in a checkpoint.
        self.register_buffer("blocks", blocks, persistent=False)

    def _read(self, source: _core.LayerSource) -> Self:
        check_device(self.blocks.device)
        wait_for(self.blocks)
        follow_thread_setting()
        source.read_into(self.blocks)
        self.register_buffer("blocks", self.blocks)
        return self

    def _blocks_to_read(self) -> torch.Tensor:
        wait_for(self.blocks)
        return self.blocks

    def _weights(self) -> tuple[Any, ...]:
        # As an attribute, a buffer is found only after a failed lookup, which is slow.
        return (self._buffers["blocks"],)

    def _run(self, operator: Any, function: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return dispatch(operator, function, inputs, self._weights(), self._layout, self._reference)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Tensors are all that survives a plain dictionary or a safetensors file.
        if f"{prefix}blocks" in destination:
            text = [*self._layout.encode()]
            destination[f"{prefix}layout"] = torch.tensor(text, dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        """Blocks of another scheme can have the same size, and would give plausible numbers."""
        # Version 0.1.0 wrote no entry, and had the layout in the metadata.
        layout = metadata.get("layout", self._layout)
        if (entry := state.pop(f"{prefix}layout", None)) is not None:
            layout = (
                entry.to("cpu", torch.uint8).numpy().tobytes().decode("ascii", "backslashreplace")
            )
        if f"{prefix}blocks" in state and layout != self._layout:
            try:
                found = _describe(layout)
            except _core.Error as error:
                raise _core.Error(f"{prefix}layout: {error}") from None
            raise _core.Error(
                f"{prefix}blocks: found those of {found}, "
                f"expected the layout of this module's {_describe(self._layout)}"
            )
        if (blocks := state.get(f"{prefix}blocks")) is not None:
            state[f"{prefix}blocks"] = _without_table(blocks, ops.layer_of(self._layout))
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        return _describe(self._layout)


class Experts(PackedModule):
    """The routed experts of one layer.

    The kernels find them through `_addresses`. That follows from the layout, so no state dict has
    it, and it is made anew wherever `blocks` go: `to_empty` would leave garbage in it.
    """

    _addresses: torch.Tensor

    def register_buffer(
        self, name: str, tensor: torch.Tensor | None, persistent: bool = True
    ) -> None:
        super().register_buffer(name, tensor, persistent)
        if name == "blocks":
            self._renew_addresses()

    def _apply(self, *arguments: Any, **settings: Any) -> Self:
        before = self._addresses
        super()._apply(*arguments, **settings)
        if self._addresses is not before:
            self._renew_addresses()
        return self

    def _renew_addresses(self) -> None:
        table = torch.tensor(ops.layer_of(self._layout).addresses, device=self.blocks.device)
        self.register_buffer("_addresses", table, persistent=False)

    def _weights(self) -> tuple[Any, ...]:
        return self._buffers["blocks"], self._buffers["_addresses"]

    @property
    def num_experts(self) -> int:
        return ops.layer_of(self._layout).experts

    @property
    def hidden_size(self) -> int:
        return ops.layer_of(self._layout).inputs

    def workspace_bytes(self, tokens: int, top_k: int, dtype: torch.dtype = torch.bfloat16) -> int:
        """For an x of this dtype, and of at most so many tokens. Zero on the CPU."""
        if not self.blocks.is_cuda:
            return 0
        layer = ops.layer_of(self._layout)
        return layer.workspace_bytes(
            tokens, top_k, dtype == torch.float32, self.blocks.device.index
        )

    def forward(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
        expert_map: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Each token's weighted sum of its experts. Ids that name no expert are skipped.

        x is [T, H] in bf16, fp16 or fp32; topk_ids, int32 or int64, and topk_weights are [T, k].
        `out` is like x, and may be x itself. `expert_map`, int32, has the place here for each id.
        """
        inputs = routed_inputs(x, topk_ids, topk_weights, expert_map)
        if out is None and workspace is None:
            return self._run(ops.experts, ops.run, *inputs)
        own = tuple(tensor for tensor in (out, workspace) if tensor is not None)
        is_plain = not (self._reference or ops.needs_dispatcher(own) or may_need_derivatives(own))
        run = partial(ops.run, out=out, workspace=workspace) if is_plain else ops.run
        y = self._run(ops.experts, run, *inputs)
        if y is out and not y.is_inference():
            torch.autograd.graph.increment_version(y)  # Autograd may have saved what it held.
        return placed_in(out, y)

    def update(self, place: int, source: "Experts", expert: int = 0) -> None:
        """Overwrites one expert with one of `source`, which has the same schemes and sizes.

        No buffer is replaced, so a captured graph stays valid.
        """
        if type(source) is not Experts or type(self) is not Experts:
            raise _core.Error(
                f"found {type(self).__name__} and {type(source).__name__}, "
                "expected two modules of experts that were loaded without `parallel`"
            )
        own, other = ops.layer_of(self._layout), ops.layer_of(source._layout)
        to, size = own.place_of(place, other, expert)
        start, _ = other.place_of(expert, other, expert)
        # Buffers that were made in inference mode can be changed only in it.
        with torch.inference_mode():
            self.blocks[to : to + size].copy_(source.blocks[start : start + size])


class EmptyShard(torch.nn.Module):
    """The share of a tensor-parallel rank that gets no hidden units."""

    blocks: torch.Tensor

    def __init__(self, whole_layout: str, device: torch.device) -> None:
        super().__init__()
        layer = ops.layer_of(whole_layout)
        self.num_experts, self.hidden_size = layer.experts, layer.inputs
        self.register_buffer("blocks", torch.empty(0, dtype=torch.uint8, device=device))

    def workspace_bytes(self, tokens: int, top_k: int, dtype: torch.dtype = torch.bfloat16) -> int:
        return 0

    def update(self, place: int, source: "EmptyShard", expert: int = 0) -> None:
        if not isinstance(source, EmptyShard):
            raise _core.Error("source: found hidden units, expected an empty shard like this one")

    def forward(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
        expert_map: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return placed_in(out, torch.zeros_like(x))


class Linear(PackedModule):
    """A quantized nn.Linear."""

    bias: torch.nn.Parameter | None

    def __init__(self, layout: str, device: torch.device, reference: bool) -> None:
        super().__init__(layout, device, reference)
        self.in_features = ops.layer_of(layout).inputs
        self.out_features = ops.layer_of(layout).outputs
        self.register_parameter("bias", None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y, bias = self._run(ops.linear, ops.run_linear, x), self._parameters["bias"]
        return y if bias is None else y + bias.to(y.dtype)
