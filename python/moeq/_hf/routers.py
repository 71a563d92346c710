"""Gives the routers whose rule is known moeq's top k, in place of up to twenty kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear

from moeq import _core
from moeq._torch.derivatives import may_need_derivatives
from moeq._torch.routing import Rule, choose_experts


class _Scores(NamedTuple):
    logits: torch.Tensor
    weight_type: torch.dtype
    rule: Rule = Rule()
    biases: torch.Tensor | None = None


def _qwen(router: Any, x: torch.Tensor) -> _Scores:
    logits = linear(x, router.weight)
    normalizes = bool(getattr(router, "norm_topk_prob", True))
    return _Scores(logits, logits.dtype, Rule(normalizes=normalizes))


def _mixtral(router: Any, x: torch.Tensor) -> _Scores:
    return _Scores(linear(x, router.weight), torch.float32)


def _gpt_oss(router: Any, x: torch.Tensor) -> _Scores:
    logits = linear(x, router.weight, router.bias)
    return _Scores(logits, logits.dtype)


def _granite(router: Any, x: torch.Tensor) -> _Scores:
    return _Scores(linear(x, router.weight).float(), x.dtype)


def _deepseek(router: Any, x: torch.Tensor) -> _Scores:
    normalizes, factor = bool(router.norm_topk_prob), float(router.routed_scaling_factor)
    rule = Rule(True, router.num_group, router.topk_group, normalizes, 1e-20, factor)
    logits = linear(x.float(), router.weight.float())
    return _Scores(logits, torch.float32, rule, router.e_score_correction_bias)


def _ernie(router: Any, x: torch.Tensor) -> _Scores:
    biases = router.moe_statics.e_score_correction_bias.flatten()
    logits = linear(x.float(), router.weight.float())
    return _Scores(logits, x.dtype, Rule(least_sum=router.norm_min), biases)


_Score = Callable[[Any, torch.Tensor], _Scores]

# By the start of the class's name, which ends in TopKRouter or TopkRouter.
_FAMILIES: dict[_Score, str] = {
    _qwen: (
        "FlexOlmo Mellum Olmoe Qwen2Moe Qwen3_5Moe Qwen3Moe Qwen3Next Qwen3VLMoeText Qwen4MoeText"
    ),
    _mixtral: "MiniMax Mixtral",
    _gpt_oss: "GptOss",
    _granite: "GraniteMoe GraniteMoeHybrid GraniteMoeShared GraniteMoeSWA",
    _deepseek: (
        "AXK1 BailingHybrid DeepseekV3 DeepseekV32 Dots1 ExaoneMoe Glm4Moe Glm4MoeLite "
        "Glm4vMoeText Glm5NextText GlmMoeDsa HYV4 KimiLinear MiMoV2Flash NemotronH SolarOpen"
    ),
    _ernie: "Ernie4_5_Moe",
}
_SCORES = {
    f"{name}TopKRouter".lower(): score
    for score, names in _FAMILIES.items()
    for name in names.split()
}


class Shared(NamedTuple):
    """The experts that every token takes, and the logits of their gate, if they have one."""

    experts: int = 0
    logits: torch.Tensor | None = None


_NONE = Shared()


def _route(router: Any, score: _Score, hidden_states: torch.Tensor, shared: Shared) -> Any:
    logits, weight_type, rule, biases = score(router, hidden_states.flatten(0, -2))
    rule = rule._replace(shared_experts=shared.experts)
    return logits, *choose_experts(
        logits, biases, router.top_k, weight_type, rule, shared_logits=shared.logits
    )


def _appended(routed: Any, shared: Shared) -> Any:
    if not shared.experts:
        return routed
    logits, weights, ids = routed
    own_ids = torch.arange(shared.experts, device=ids.device).expand(len(ids), -1) + logits.shape[1]
    gates = torch.ones_like(weights[:, 0]) if shared.logits is None else shared.logits.sigmoid()
    own_weights = gates[:, None].to(weights.dtype).expand_as(own_ids)
    return logits, torch.cat([weights, own_weights], dim=1), torch.cat([ids, own_ids], dim=1)


def route_with(router: Any, x: torch.Tensor, shared: Shared) -> Any:
    """The logits, and the weights and ids with those of the shared experts."""
    return router(x, shared) if hasattr(router, "takes_shared") else _appended(router(x), shared)


def is_known(router: object) -> bool:
    return type(router).__name__.lower() in _SCORES


@cache
def _adapted(kind: Any) -> Any:
    """A class, since torch.compile would compile anew for each module's own `forward`."""
    score = _SCORES[kind.__name__.lower()]

    def forward(router: Any, hidden_states: torch.Tensor, shared: Shared = _NONE) -> Any:
        # In the family's own code a derivative reaches the experts, which refuse it.
        gate = () if shared.logits is None else (shared.logits,)
        needs_own = may_need_derivatives((hidden_states, *router.parameters(), *gate))
        if needs_own or torch.is_autocast_enabled(hidden_states.device.type):
            return _appended(kind.forward(router, hidden_states), shared)
        return _route(router, score, hidden_states, shared)

    def reduce(router: Any) -> Any:
        return _new_adapted, (kind,), vars(router)

    return type(
        f"Fused{kind.__name__}",
        (kind,),
        {"forward": forward, "takes_shared": True, "__reduce__": reduce},
    )


def _new_adapted(kind: Any) -> Any:
    """For pickle, which finds a class by its name."""
    return object.__new__(_adapted(kind))


def _agrees(router: Any, score: _Score) -> bool:
    """Another version of transformers may have another rule, or return things in another order."""
    x = torch.randn(
        64, router.weight.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu"
    )
    x = x.to(router.weight.device, router.weight.dtype)
    theirs = router(x)
    try:
        own = _route(router, score, x, _NONE)
    except (AttributeError, _core.Error):
        return False
    if [(t.shape, t.dtype) for t in own] != [(t.shape, t.dtype) for t in theirs]:
        return False
    # Experts that tie have equal weights.
    found, expected = (each[1].float().sort().values for each in (own, theirs))
    return torch.equal(own[0], theirs[0]) and torch.allclose(found, expected, rtol=2**-6)


@torch.no_grad()
def adapt_routers(model: Any) -> None:
    for module in model.modules():
        score = _SCORES.get(type(module).__name__.lower())
        if score is not None and _agrees(module, score):
            plain: type = type(module)
            module.__class__ = _adapted(plain)
