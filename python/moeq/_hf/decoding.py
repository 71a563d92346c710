"""Makes `generate` replay one CUDA graph for each token, over transformers' static cache."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from transformers import cache_utils

from moeq import _core
from moeq._hf.compiled_layers import compiled_layers
from moeq._torch.graphs import capture

DECODINGS = ("eager", "graph", "compile")

# A window's layer counts its tokens in Python, which no replay would do. It becomes a plain one,
# and its mask keeps the window.
_WINDOW = "StaticSlidingWindowLayer"
_REPLAYABLE = {
    _WINDOW,
    "StaticLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndStaticFullAttentionLayer",
    "DummyLayer",
}


def check_decoding(decoding: str, device: torch.device, is_parallel: bool, backend: str) -> None:
    if decoding not in DECODINGS:
        raise _core.Error(f"decoding: found {decoding!r}, expected one of {', '.join(DECODINGS)}")
    if decoding != "eager" and (device.type != "cuda" or is_parallel or backend != "auto"):
        raise _core.Error(f"found the decoding {decoding!r}, expected it on the kernels of one GPU")


def _warn(reason: str) -> None:
    warnings.warn(f"decoding without a CUDA graph, which is slower: {reason}", stacklevel=2)


def _cache_of(inputs: dict[str, Any]) -> Any:
    """Its keyword differs between versions of transformers."""
    return next(value for value in inputs.values() if isinstance(value, cache_utils.Cache))


def _identities(tree: Any) -> list[Any]:
    """All that a graph takes as fixed: where the tensors lie, and every other value."""
    leaves = tree_flatten(tree)[0]
    return [leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def _signature(leaves: list[Any]) -> list[Any]:
    return [(leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


class _Step:
    """The model's forward pass, for one call of `generate`.

    The first runs as usual. If it changes nothing in the cache but the values of its tensors, and
    the second has inputs of the same form, then that is captured.
    """

    def __init__(self, model: Any, compiles: bool, compile_config: Any = None) -> None:
        self._model, self._compiles = model, compiles
        self._signature: list[Any] | None = None
        self._replay: Callable[[], Any] | None = None
        self._inputs: list[Any] = []
        self._is_eager = False

    def __call__(self, **inputs: Any) -> Any:
        leaves, form = tree_flatten(inputs)
        if self._signature is None:
            self._signature = _signature(leaves)
            # Both steps get the same tensors. For a copy in the place of a view, torch.compile
            # may compile again, and that would break the capture.
            self._inputs = tree_map_only(torch.Tensor, torch.clone, leaves)
            return self._first(tree_unflatten(self._inputs, form))
        if not self._is_eager and _signature(leaves) != self._signature:
            self._give_up("the model's inputs change their shape from token to token")
        if not self._is_eager and self._replay is None:
            self._capture(tree_unflatten(self._inputs, form))
        if self._replay is None:
            return self._model(**inputs)
        for fixed, leaf in zip(self._inputs, leaves, strict=True):
            if isinstance(leaf, torch.Tensor):
                fixed.copy_(leaf)
        return tree_map_only(torch.Tensor, torch.clone, self._replay())

    def _forward(self, inputs: dict[str, Any]) -> Any:
        if not self._compiles:
            return self._model(**inputs)
        with compiled_layers(self._model, _cache_of(inputs)):
            return self._model(**inputs)

    def _first(self, inputs: dict[str, Any]) -> Any:
        state = [vars(layer) for layer in _cache_of(inputs).layers]
        before = _identities(state)
        output = self._forward(inputs)
        if _identities(state) != before:
            self._give_up("the cache keeps a part of its state on the host")
        return output

    def _capture(self, inputs: dict[str, Any]) -> None:
        try:
            self._replay = capture(partial(self._forward, inputs), self._model.device)
        except RuntimeError as error:
            self._give_up(f"the model cannot be captured ({str(error).splitlines()[0]})")

    def _give_up(self, reason: str) -> None:
        self._is_eager, self._replay = True, None
        _warn(reason)


def _static_cache(prepare: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    cache = prepare(*arguments, **settings)
    # transformers never makes a cache shorter than the last one.
    length = max(
        settings["max_cache_len"], *(getattr(each, "max_cache_len", 0) for each in cache.layers)
    )
    for index, layer in enumerate(cache.layers):
        if type(layer).__name__ == _WINDOW:
            cache.layers[index] = cache_utils.StaticLayer(length)
    return cache


def decode_in_graphs(model: Any, compiles: bool) -> None:
    if not model._supports_default_dynamic_cache():
        return _warn("the model has a cache of its own")
    if getattr(model.config.get_text_config(), "attention_chunk_size", None):
        return _warn("transformers has no static form of attention in chunks")
    try:
        kinds = {type(layer).__name__ for layer in cache_utils.StaticCache(model.config, 1).layers}
    except KeyError as error:
        return _warn(f"transformers has no static cache for layers of the type {error}")
    if others := kinds - _REPLAYABLE:
        return _warn(f"the cache has a {min(others)}")
    model.generation_config.cache_implementation = "static"
    model._prepare_static_cache = partial(_static_cache, model._prepare_static_cache)
    model.get_compiled_call = partial(_Step, model, compiles)
