"""moeq's layers in the place of SGLang's experts and quantized linear layers."""

import json
from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel
from sglang.srt.utils import is_cuda

from moeq._engines.served import Partition, ServedCheckpoint, add_empty_weight, refuse
from moeq._hub import Place


def open_checkpoint() -> ServedCheckpoint:
    model, moe = get_model(), get_exec().moe
    refuse(
        {
            "LoRA": get_lora().enable_lora or get_lora().lora_paths,
            "data parallelism": get_parallel().dp_size > 1,
            "--moe-a2a-backend": moe.moe_a2a_backend != "none",
            "--moe-runner-backend": moe.moe_runner_backend != "auto",
            "--load-format": model.load_format not in ("auto", "safetensors"),
        }
    )
    place = Place(model.revision, cache_dir=model.download_dir)
    quantization = json.loads(model.json_model_override_args).get("moeq")
    return ServedCheckpoint.find(model.model_path, place, quantization)


def _shared_module(layer: int) -> str:
    return f"model.layers.{layer}.mlp.shared_experts"


def _has_all_experts() -> bool:
    moe = get_exec().moe
    return get_parallel().moe_ep_size == 1 and not (moe.enable_eplb or moe.ep_num_redundant_experts)


def can_fuse_shared_expert(checkpoint: ServedCheckpoint) -> bool:
    layers = checkpoint.sparse_layers
    return _has_all_experts() and all(checkpoint.with_shared(n, _shared_module(n)) for n in layers)


def method_for(checkpoint: ServedCheckpoint, layer: torch.nn.Module, prefix: str) -> Any:
    if isinstance(layer, FusedMoE):
        return ExpertsMethod(checkpoint)
    if not isinstance(layer, LinearBase):
        return None
    modules = checkpoint.take_linear(prefix)
    return LinearMethod(checkpoint, modules) if modules else UnquantizedLinearMethod()


class ExpertsMethod(FusedMoEMethodBase):
    """It gives this rank's sum. SGLang adds the other ranks, and a shared expert of its own."""

    # With CUDA the models leave the routed scaling to the method, unless the top k applies it.
    # Elsewhere they apply it themselves, and DeepSeek's does so whatever this says.
    fuse_routed_scaling_factor_in_topk = is_cuda()

    def __init__(self, checkpoint: ServedCheckpoint) -> None:
        self._checkpoint = checkpoint

    def create_weights(self, layer: Any, moe_intermediate_size: int, **sizes: Any) -> None:
        index, shared = layer.layer_id, layer.num_fused_shared_experts
        is_taken = not shared or (
            _has_all_experts()
            and shared == self._checkpoint.take_shared(index, _shared_module(index))
        )
        fused = "these fused shared experts (add --disable-shared-experts-fusion)"
        refuse({fused: not is_taken, "experts with biases": layer.with_bias})
        experts = layer.num_experts - get_exec().moe.ep_num_redundant_experts - shared
        self._checkpoint.require_experts(
            layer.layer_id, experts, layer.hidden_size, moe_intermediate_size
        )
        self._device = torch.get_default_device()

    def create_moe_runner(self, layer: Any, config: Any) -> None:
        refuse(
            {
                f"the activation {config.activation}": config.activation != "silu",
                "experts without a gate": not config.is_gated,
                "a clamped SwiGLU": any(
                    (config.gemm1_alpha, config.gemm1_clamp_limit, config.swiglu_limit)
                ),
                "routing weights on the experts' input": config.apply_router_weight_on_input,
                "outputs that are not summed": config.no_combine,
            }
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        """SGLang gives each rank a run of slots, and turns the ids into places in it."""
        first = layer.moe_ep_rank * layer.num_local_experts
        own = [*range(first, first + layer.num_local_experts)]
        if (
            not layer.num_fused_shared_experts
            and layer.uses_expert_location
            and (placement := get_global_expert_location_metadata())
        ):
            own = placement.physical_to_logical_map_cpu[layer.layer_id, own].tolist()
        where = layer.layer_id, self._device, (layer.moe_tp_rank, layer.moe_tp_size)
        if get_exec().moe.enable_eplb:
            layer.moeq = self._checkpoint.movable_experts(*where, own, layer.moe_ep_size)
        else:
            layer.moeq = self._checkpoint.experts(*where, own)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        routing = dispatch_output.topk_output
        y = layer.moeq(dispatch_output.hidden_states, routing.topk_ids, routing.topk_weights)
        return StandardCombineInput(hidden_states=y)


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
        add_empty_weight(layer)
        self._partition = Partition(input_size_per_partition, output_partition_sizes, input_size)
        self._device = torch.get_default_device()

    def process_weights_after_loading(self, layer: Any) -> None:
        shard = get_group_rank_size(layer.tp_group) if hasattr(layer, "tp_group") else (0, 1)
        layer.moeq = self._checkpoint.linear(self._modules, self._partition, shard, self._device)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        y: torch.Tensor = layer.moeq(x)
        return y if bias is None else y + bias
