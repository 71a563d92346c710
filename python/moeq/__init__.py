"""Quantized Mixture-of-Experts layers for NVIDIA GPUs and CPUs."""

import importlib as _importlib
import typing as _typing

import wrapt as _wrapt

from moeq import _lazy
from moeq._core import Error

if _typing.TYPE_CHECKING:
    from moeq._cli.function import quantize
    from moeq._experts import load_experts, quantize_experts
    from moeq._hf.loading import load_model
    from moeq._linear import load_linear
    from moeq._parallel.placement import plan_placement
    from moeq._parallel.ranks import ExpertParallel
    from moeq._parallel.rebalance import rebalance

__version__ = "0.2.0"
__all__ = [
    "Error",
    "ExpertParallel",
    "load_experts",
    "load_linear",
    "load_model",
    "plan_placement",
    "quantize",
    "quantize_experts",
    "rebalance",
]

# PyTorch takes seconds to import, and most commands do without it.
_HOME = {
    "load_experts": "_experts",
    "quantize_experts": "_experts",
    "quantize": "_cli.function",
    "load_linear": "_linear",
    "load_model": "_hf.loading",
    "plan_placement": "_parallel.placement",
    "ExpertParallel": "_parallel.ranks",
    "rebalance": "_parallel.rebalance",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOME:
        raise AttributeError(f"module 'moeq' has no attribute {name!r}")
    with _lazy.require_torch(f"moeq.{name}"):
        return getattr(_importlib.import_module(f"moeq.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_wrapt.register_post_import_hook(lambda _: _lazy.unpin_process_group(), "torch")
_wrapt.register_post_import_hook(
    lambda _: _importlib.import_module("moeq._hf.quantizer"), "transformers.quantizers"
)
_wrapt.register_post_import_hook(
    lambda module: module.model_registry.register("moeq", target="moeq._tasks.model:MoeqLM"),
    "lm_eval.api.registry",
)
