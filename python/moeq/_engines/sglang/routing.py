"""moeq's top k in the place of SGLang's, which still maps and records the ids."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.moe.topk import TopK, fused_shared_expert_weight

from moeq._engines.routing import rule_of
from moeq._torch.routing import Rule, choose_experts


def _choose(
    rule: Rule, biases: torch.Tensor | None, gating_output: torch.Tensor, topk: int, **ignored: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    routed = topk - rule.shared_experts
    return choose_experts(gating_output, biases, routed, torch.float32, rule, id_type=torch.int32)


def take_over(model: Any) -> None:
    for module in model.modules():
        if type(module) is not TopK or (config := module.topk_config).custom_routing_function:
            continue
        biases, is_grouped = config.correction_bias, config.use_grouped_topk
        # With groups and biases, SGLang takes the sigmoid whatever the setting.
        scoring = "sigmoid" if is_grouped and biases is not None else config.scoring_func
        groups = config.num_expert_group if is_grouped else None
        rule = rule_of(
            scoring,
            groups,
            config.topk_group,
            has_biases=biases is not None,
            normalizes=config.renormalize,
        )
        shared, factor = config.num_shared_topk_slots, config.routed_scaling_factor
        if rule is None or (shared and not is_grouped):
            continue
        scales = config.apply_routed_scaling_factor_on_output
        rule = rule._replace(
            factor=float(factor or 1) if scales else 1.0,
            shared_experts=shared,
            shared_weight=fused_shared_expert_weight(
                routed_scaling_factor=factor, fused_in_topk=scales
            ),
        )
        config.custom_routing_function = partial(_choose, rule, biases)
        config.use_grouped_topk, config.routed_scaling_factor = False, None
