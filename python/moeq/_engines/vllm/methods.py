"""moeq's layers in the place of vLLM's experts and quantized linear layers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
)
from vllm.model_executor.models.utils import extract_layer_index

from moeq import _core
from moeq._engines.served import Rows, ServedCheckpoint
from moeq._sources import find_checkpoint

# Some models add these to their own mapping only after they are built.
_FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}


def _refuse(features: Mapping[str, object]) -> None:
    for name, is_wanted in features.items():
        if is_wanted:
            raise _core.Error(f"found {name}, which moeq's plugin does not serve")


class Loading:
    """One worker's building of one model."""

    def __init__(self) -> None:
        config = get_current_vllm_config()
        parallel, model = config.parallel_config, config.model_config
        _refuse(
            {
                "LoRA": config.lora_config,
                "data parallelism": parallel.data_parallel_size > 1,
                "--enable-eplb": parallel.enable_eplb,
                "a second, online quantization": model.quantization_config,
            }
        )
        folder = find_checkpoint(
            model.model, revision=model.revision, cache_dir=config.load_config.download_dir
        )
        self.checkpoint = ServedCheckpoint(folder, config.additional_config.get("moeq"))
        _refuse({"a quantized lm_head": "lm_head" in self.checkpoint.quantized_linears})
        self.has_given_floats = False
        self._taken: set[str] = set()
        self._layers: set[int] = set()

    def method_for(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            self._layers.add(extract_layer_index(prefix))
            return ExpertsMethod(layer.moe_config, self.checkpoint, extract_layer_index(prefix))
        if not isinstance(layer, LinearBase):
            return None
        parent, _, leaf = prefix.rpartition(".")
        modules = [f"{parent}.{name}" for name in _FUSED.get(leaf, [leaf])]
        if self.checkpoint.quantized_linears.isdisjoint(modules):
            return UnquantizedLinearMethod()
        self._taken.update(modules)
        self._layers.add(extract_layer_index(prefix))
        return LinearMethod(self.checkpoint, modules)

    def float_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        # vLLM would leave the weights of such a layer uninitialized, without a word.
        for module in sorted(self.checkpoint.quantized_linears - self._taken):
            if extract_layer_index(module) in self._layers:
                raise _core.Error(
                    f"{self.checkpoint.folder}: {module}: found it quantized, expected floats: "
                    "vLLM's model does not offer this layer to a plugin"
                )
        return self.checkpoint.float_tensors(self._taken)


class ExpertsMethod(FusedMoEMethodBase):
    """It gives this rank's routed sum. vLLM adds the shared experts and the other ranks."""

    def __init__(self, moe: Any, checkpoint: ServedCheckpoint, index: int) -> None:
        super().__init__(moe)
        self._checkpoint, self._index = checkpoint, index

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        moe = self.moe
        _refuse(
            {
                f"the activation {moe.activation.value}": moe.activation.value != "silu",
                "a clamped SwiGLU": any(
                    (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
                ),
                "experts with biases": moe.has_bias,
                "routing weights on the experts' input": layer.apply_router_weight_on_input,
            }
        )
        self._checkpoint.require_experts(
            self._index, moe.num_experts, moe.hidden_dim, moe.intermediate_size
        )
        self._device = torch.get_default_device()

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        places = None if layer.expert_map is None else layer.expert_map.tolist()
        shard = self.moe.tp_rank, self.moe.tp_size
        layer.moeq = self._checkpoint.experts(self._index, self._device, shard, places)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        y: torch.Tensor = layer.moeq(x, topk_ids, topk_weights)
        return y


class LinearMethod(LinearMethodBase):
    def __init__(self, checkpoint: ServedCheckpoint, modules: list[str]) -> None:
        self._checkpoint, self._modules = checkpoint, modules

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._parts = [
            self._own_rows(layer, module, count, input_size)
            for module, count in zip(self._modules, output_partition_sizes, strict=True)
        ]
        is_split = input_size_per_partition != input_size
        self._columns = (
            layer.tp_rank * input_size_per_partition * is_split,
            input_size_per_partition,
        )
        self._device = torch.get_default_device()

    def _own_rows(self, layer: Any, module: str, count: int, inputs: int) -> Rows:
        """Where there are fewer key heads than ranks, neighbouring ranks have the same one."""
        rows, columns = self._checkpoint.shape_of(module)
        parts = rows // count
        if columns != inputs or rows % count or layer.tp_size % parts:
            raise _core.Error(
                f"{self._checkpoint.folder}: {module}: found the shape [{rows}, {columns}], "
                f"expected {inputs} inputs, and {count} outputs for each of {layer.tp_size} ranks"
            )
        return module, layer.tp_rank * parts // layer.tp_size * count, count

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.moeq = self._checkpoint.linear(self._parts, self._columns, self._device)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        y: torch.Tensor = layer.moeq(x)
        return y if bias is None else y + bias
