"""moeq's logits and top k in the place of vLLM's, and the shared expert among its choices."""

from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from moeq._engines.routing import rule_of
from moeq._torch.routing import Rule, choose_experts, compute_logits

_ROUTERS = ("CPURouter", "FusedTopKBiasRouter", "FusedTopKRouter", "GroupedTopKRouter")
_SPECIAL = ("custom_routing_function", "_hash_indices_table", "bias_vl")
# They are SwiGLU, and may have an `expert_gate`.
_MLPS = ("DeepseekV2MLP", "Ernie4_5_MoeMLP", "Glm4MoeMLP", "Qwen3MoeMLP")


def known_rule(router: Any) -> Rule | None:
    def setting(name: str) -> Any:
        return getattr(router, name, None)

    is_special = any(setting(name) is not None for name in _SPECIAL)
    if type(router).__name__ not in _ROUTERS or is_special or setting("num_fused_shared_experts"):
        return None
    is_grouped = getattr(router, "use_grouped_topk", True)
    rule = rule_of(
        router.scoring_func,
        setting("num_expert_group") if is_grouped else None,
        setting("topk_group"),
        has_biases=setting("e_score_correction_bias") is not None,
        normalizes=router.renormalize,
    )
    return rule and rule._replace(factor=float(setting("routed_scaling_factor") or 1))


def plain_shared_expert(runner: Any) -> Any:
    """The MLP whose output the runner only adds to that of the experts, if it has one."""
    mlp = runner.shared_experts and runner.shared_experts._layer
    transforms = runner.routed_input_transform, runner.routed_output_transform
    if type(mlp).__name__ not in _MLPS or transforms != (None, None):
        return None
    # In fp16, DeepSeek's runner scales the shared expert in place of the others.
    guards = runner.routed_scaling_factor != 1 and runner.moe_config.in_dtype == torch.float16
    is_split_alike = mlp.down_proj.tp_size == runner.moe_config.tp_size
    is_plain = type(mlp.act_fn).__name__ == "SiluAndMul" and not mlp.down_proj.reduce_results
    return mlp if is_plain and is_split_alike and not guards else None


def drop_shared_expert(runner: Any, mlp: Any) -> None:
    runner._shared_experts = None
    runner._forward_entry = runner._select_forward()
    del mlp.gate_up_proj, mlp.down_proj


def _choose(
    router: Any,
    rule: Rule,
    shared_gate: Any,
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    indices_type: torch.dtype | None,
    **ignored: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    return choose_experts(
        router_logits,
        getattr(router, "e_score_correction_bias", None),
        router.top_k,
        torch.float32,
        rule,
        shared_logits=None if shared_gate is None else shared_gate(hidden_states)[0][:, 0],
        is_padding=get_moe_padding_mask(router_logits.shape[0]),
        id_type=indices_type or torch.int32,
    )


def take_over(router: Any, rule: Rule, shared_gate: Any) -> None:
    router._compute_routing = partial(_choose, router, rule, shared_gate)


def _logits(gate: Any, x: torch.Tensor) -> tuple[torch.Tensor, None]:
    return compute_logits(x, gate.weight), None


def take_over_gate(runner: Any) -> None:
    """Only a plain product in the model's own type. For logits in fp32, vLLM has fast kernels."""
    gate, dtype = runner.gate, runner.moe_config.in_dtype
    if type(gate).__name__ not in ("GateLinear", "ReplicatedLinear") or envs.VLLM_BATCH_INVARIANT:
        return
    is_plain = isinstance(gate.quant_method, UnquantizedLinearMethod) and gate.bias is None
    types = {gate.weight.dtype, getattr(gate, "out_dtype", None) or dtype}
    if is_plain and gate.return_bias and gate.weight.is_cuda and types == {dtype}:
        gate.forward = partial(_logits, gate)
