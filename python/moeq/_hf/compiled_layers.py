"""torch.compile for one decoder layer, which then serves all that are like it.

Compiling a whole step takes minutes. Layers differ in their weights, which are inputs of the
compiled code, and in their number, which would be a constant in it. So a layer runs without its
number, and with only its own part of the cache.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.cache_utils import Cache, StaticLayer
from transformers.modeling_layers import GradientCheckpointingLayer

from moeq import _core

# With one token, this turns each projection into a reduction that is fused with its neighbours.
_OPTIONS: dict[str, Any] = {"coordinate_descent_tuning": True}


class _NoNumber:
    """A layer that needs its number for more than the cache fails, and takes no wrong one."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("a layer asks for its own number")

    __bool__ = __eq__ = __hash__ = _refuse


class _OwnCache(Cache):  # type: ignore[misc]
    def update(self, keys: Any, values: Any, layer_idx: Any, *rest: Any, **settings: Any) -> Any:
        return self.layers[0].update(keys, values, *rest, **settings)


def _run(layer: Any, /, *arguments: Any, **settings: Any) -> Any:
    return type(layer).forward(layer, *arguments, **settings)


def _with_cache(run: Any, own: Cache, /, *arguments: Any, **settings: Any) -> Any:
    def swap(value: Any) -> Any:
        return own if isinstance(value, Cache) else value

    try:
        return run(*map(swap, arguments), **{key: swap(value) for key, value in settings.items()})
    except (TypeError, torch._dynamo.exc.TorchDynamoException) as error:
        reason = str(error).splitlines()[0]
        raise _core.Error(f"the layers do not compile ({reason}); decode without that") from error


@contextmanager
def compiled_layers(model: Any, cache: Cache) -> Iterator[None]:
    """Those with plain attention. Others, such as recurrent ones, run as they are."""
    run = torch.compile(_run, options=_OPTIONS)
    layers = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    with ExitStack() as stack:
        # PyTorch's plain attention compiles to reductions, which need no copy of the cache for each
        # head. With one token, its fused kernels take four times as long.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        # Each layer of mixed widths has a layout of its own.
        stack.enter_context(torch._dynamo.config.patch(recompile_limit=4 * len(layers)))
        for layer in layers:
            numbered = [m for m in layer.modules() if type(getattr(m, "layer_idx", None)) is int]
            numbers = {module.layer_idx for module in numbered}
            if len(numbers) != 1 or type(own := cache.layers[numbers.pop()]) is not StaticLayer:
                continue
            for module in numbered:
                stack.enter_context(patch.object(module, "layer_idx", _NoNumber()))
            forward = partial(_with_cache, partial(run, layer), _OwnCache(layers=[own]))
            stack.enter_context(patch.object(layer, "forward", forward))
        yield
