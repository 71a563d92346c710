"""moeq's layers in the place of vLLM's experts and quantized linear layers."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed.eplb.eplb_state import EplbState
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
)
from vllm.model_executor.models.utils import extract_layer_index

from moeq import _core
from moeq._engines.placing import Placer
from moeq._engines.served import Partition, ServedCheckpoint, add_empty_weight, refuse
from moeq._engines.vllm import routing
from moeq._hub import Place
from moeq._torch.devices import check_device
from moeq._torch.offload import Offload

_WITHOUT_DRAFT_MODEL = ("ngram", "ngram_gpu", "suffix")


def open_checkpoint() -> ServedCheckpoint:
    config = get_current_vllm_config()
    parallel, model = config.parallel_config, config.model_config
    drafting = config.speculative_config
    refuse(
        {
            "LoRA": config.lora_config,
            "an --all2all-backend other than allgather_reducescatter": (
                parallel.data_parallel_size > 1
                and parallel.all2all_backend != "allgather_reducescatter"
            ),
            "--enable-elastic-ep": parallel.enable_elastic_ep,
            "a quantized draft model": (
                drafting
                and drafting.method not in _WITHOUT_DRAFT_MODEL
                and drafting.draft_model_config.quantization == "moeq"
            ),
            "a second, online quantization": model.quantization_config,
        }
    )
    if config.device_config.device_type == "cpu" and model.is_deepseek_mla:
        # vLLM's RoPE kernel for CPUs misreads DeepSeek's queries, which have an axis of heads.
        chosen = config.compilation_config.custom_ops
        chosen[:] = [*(op for op in chosen if op[1:] != "rotary_embedding"), "-rotary_embedding"]
    place = Place(model.revision, cache_dir=config.load_config.download_dir, token=model.hf_token)
    return ServedCheckpoint.find(model.model, place, config.additional_config.get("moeq"))


def make_placer() -> Placer:
    config = get_current_vllm_config()
    settings, cache = config.additional_config, config.cache_config
    asked = Offload.parse(settings.get("moeq_gpu_memory"), settings.get("moeq_cpu_assist", False))
    parallel = config.parallel_config
    if parallel.enable_eplb:
        asked.refuse("EPLB")
    # With a size for its KV cache, vLLM ignores the share.
    share = 1 if cache.kv_cache_memory_bytes else cache.gpu_memory_utilization
    return Placer(
        asked, share, parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
    )


def method_for(
    checkpoint: ServedCheckpoint, placer: Placer, layer: torch.nn.Module, prefix: str
) -> Any:
    if isinstance(layer, RoutedExperts):
        return ExpertsMethod(layer.moe_config, checkpoint, placer, extract_layer_index(prefix))
    if not isinstance(layer, LinearBase):
        return None
    modules = checkpoint.take_linear(prefix)
    return LinearMethod(checkpoint, placer, modules) if modules else UnquantizedLinearMethod()


class ExpertsMethod(FusedMoEMethodBase):
    """It gives this rank's sum. vLLM adds the other ranks, and any shared expert that it keeps."""

    supports_eplb = True

    def __init__(self, moe: Any, checkpoint: ServedCheckpoint, placer: Placer, index: int) -> None:
        super().__init__(moe)
        self._checkpoint, self._placer, self._index = checkpoint, placer, index
        self._config = get_current_vllm_config()

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        moe = self.moe
        refuse({"routing weights on the experts' input": layer.apply_router_weight_on_input})
        self._checkpoint.require_experts(
            self._index, moe.num_logical_experts, moe.hidden_dim, moe.intermediate_size
        )
        departures = {
            f"the activation {moe.activation.value}": moe.activation.value != "silu",
            "a clamped SwiGLU": any((layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)),
            "experts with biases": moe.has_bias,
        }
        self._checkpoint.require_function(self._index, departures)
        self._device, self._shard = torch.get_default_device(), (moe.tp_rank, moe.tp_size)
        self._name = layer.layer_name
        self._slots: list[int] | None = None  # Among those of all ranks, which a call's ids name.
        if layer.expert_map is not None or moe.moe_parallel_config.enable_eplb:
            places = (
                range(moe.num_experts) if layer.expert_map is None else layer.expert_map.tolist()
            )
            own = (slot for slot in range(moe.num_experts) if places[slot] >= 0)
            self._slots = sorted(own, key=places.__getitem__)
        self._announce()

    def _announce(self) -> None:
        if not self.moe.moe_parallel_config.enable_eplb and (
            source := self._checkpoint.own_experts(self._index, self._shard, self._slots)
        ):
            self._placer.sources[self._index] = source

    def take_routing(self) -> None:
        """Once the model is built, and before it is loaded. Every rank decides alike."""
        runner = self._config.compilation_config.static_forward_context[self._name]
        routing.take_over_gate(runner)
        if (rule := routing.known_rule(runner.router)) is None:
            return
        mlp, gate = self._shared_expert_of(runner), None
        if mlp and (count := self._take_shared(runner, mlp)):
            # The runner scales the whole sum.
            weight = 1 / runner.routed_scaling_factor
            rule = rule._replace(shared_experts=count, shared_weight=weight)
            gate = getattr(mlp, "expert_gate", None)
        routing.take_over(runner.router, rule, gate)

    def _shared_expert_of(self, runner: Any) -> Any:
        """None unless vLLM can do without it."""
        has_all_tokens = self._slots is None and not runner.do_naive_dispatch_combine
        if not has_all_tokens or self._config.aux_output_config.enable_return_routed_experts:
            return None
        return routing.plain_shared_expert(runner)

    def _take_shared(self, runner: Any, mlp: Any) -> int:
        """Returns how many experts it has become."""
        module = mlp.down_proj.prefix.rpartition(".")[0]
        # On a GPU, vLLM runs it on a second stream, which beats a mixed layer's further kernels.
        if self._config.device_config.device_type == "cuda":
            source = self._checkpoint.with_shared(self._index, module)
            if source is None or _core.Layer(source.layout).is_mixed:
                return 0
        count = self._checkpoint.take_shared(self._index, module)
        if not count:
            return 0
        for linear in (mlp.gate_up_proj, mlp.down_proj):
            if isinstance(linear.quant_method, LinearMethod):
                linear.quant_method.settle()
        routing.drop_shared_expert(runner, mlp)
        self._announce()
        return count

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        moe, checkpoint = self.moe, self._checkpoint
        where, slots = (self._index, self._device, self._shard), self._slots
        if moe.moe_parallel_config.enable_eplb:
            expert_in = EplbState.build_initial_global_physical_to_logical_map(
                moe.num_logical_experts, moe.num_experts - moe.num_logical_experts
            )
            own = [expert_in[slot] for slot in slots or ()]
            layer.moeq = checkpoint.movable_experts(*where, own, moe.ep_size)
        elif self._index in self._placer.sources:
            device = check_device(self._device)
            layer.moeq = self._placer.experts(self._index, moe.experts_per_token, device)
        else:
            layer.moeq = checkpoint.experts(*where, slots)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        y: torch.Tensor = layer.moeq(x, topk_ids, topk_weights, expert_map=layer.expert_map)
        return y


class LinearMethod(LinearMethodBase):
    def __init__(self, checkpoint: ServedCheckpoint, placer: Placer, modules: list[str]) -> None:
        self._checkpoint, self._placer, self._modules = checkpoint, placer, modules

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
        self._weights = input_size_per_partition * sum(output_partition_sizes)
        self._placer.unread_bytes += self._weights  # At 8 bits.
        self._device = torch.get_default_device()

    def settle(self) -> None:
        """Its weights are no longer to come."""
        self._placer.unread_bytes -= self._weights

    def process_weights_after_loading(self, layer: Any) -> None:
        shard = layer.tp_rank, layer.tp_size
        self.settle()
        layer.moeq = self._checkpoint.linear(self._modules, self._partition, shard, self._device)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        y: torch.Tensor = layer.moeq(x)
        return y if bias is None else y + bias
