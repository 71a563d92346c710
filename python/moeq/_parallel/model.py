"""Keeps the ranks of a transformers model in step."""

from functools import cache, partial, wraps
from typing import Any

import torch

from moeq._parallel.digests import add_digest, require_same
from moeq._parallel.experts import ParallelExperts, describe_layers, parallel_layers
from moeq._parallel.padding import filler_of, masked_tokens, tokens_of
from moeq._parallel.ranks import Ranks, digest
from moeq._sources import QuantizationRequest


def describe_model(quantization: QuantizationRequest, model: Any) -> str:
    """What all ranks must have in common. Each has read all but the experts in full."""
    shares = {layer.blocks for layer in parallel_layers(model)}
    # Not what each rank derives on its own processor, such as RoPE's frequencies.
    stored = dict.fromkeys(model.state_dict(keep_vars=True).values())
    total = torch.zeros(1, dtype=torch.int64, device=model.device)
    add_digest(total, [tensor.detach() for tensor in stored if tensor not in shares])
    settings = model.config.to_dict()
    for key in ("_name_or_path", "transformers_version", "quantization_config"):
        settings.pop(key, None)
    return (
        f"{describe_layers(quantization, model)} with the other weights {digest(total.item())} "
        f"and the config {digest(sorted(settings.items()))}"
    )


def _require_same_inputs(
    first: ParallelExperts, model: Any, arguments: tuple[Any, ...], named: dict[str, Any]
) -> None:
    """Ranks that sample with different seeds would otherwise add up each other's tokens."""
    inputs = (*arguments, *(named[name] for name in sorted(named)))
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    require_same(first._ranks, tensors, first.loads, may_wait=True)
    # Once a step is enough, and hidden states may differ in the last bit between processors.
    first._ranks.are_tokens_compared = True


def _find_padding(
    ranks: Ranks, model: Any, arguments: tuple[Any, ...], named: dict[str, Any]
) -> None:
    if ranks.padding is None:  # `generate` knows better.
        mask = arguments[1] if len(arguments) > 1 else named.get("attention_mask")
        ranks.padding = masked_tokens(tokens_of(arguments, named), mask)


def _end_step(ranks: Ranks, *ignored: Any) -> None:
    ranks.are_tokens_compared, ranks.padding = False, None


def _finish(layers: list[ParallelExperts]) -> None:
    """Ranks need not end a generation at the same step, and those that go on need this one."""
    first = layers[0]
    if first._ranks.exchange == "all_reduce":
        # A rank that goes on meets this with its next tokens.
        require_same(first._ranks, [], first.loads, may_wait=True)
        return
    with torch.no_grad():
        while first._serve():
            for layer in layers[1:]:
                layer._serve()


@cache
def _generating_in_step(base: Any) -> type:
    """A subclass, since a function on the model would hold it, and delay freeing its memory."""

    @wraps(base.generate)
    def generate(self: Any, *arguments: Any, **named: Any) -> Any:
        layers = parallel_layers(self)
        self._moeq_ranks.filler = filler_of(self, named)
        try:
            # transformers' own way knows only the default group, and runs on past a static cache.
            result = base.generate(self, *arguments, **named | {"synced_gpus": False})
        finally:
            _end_step(self._moeq_ranks)
        _finish(layers)
        return result

    @wraps(base.prepare_inputs_for_generation)
    def prepare(self: Any, *arguments: Any, **named: Any) -> Any:
        """With a static cache, the model itself gets a mask that no longer shows the padding."""
        inputs = base.prepare_inputs_for_generation(self, *arguments, **named)
        ranks, tokens = self._moeq_ranks, tokens_of((), inputs)
        ranks.padding = masked_tokens(tokens, named.get("attention_mask"))
        if tokens is not None and tokens.shape[1:] == (1,) and ranks.filler is not None:
            ranks.padding = tokens.flatten() == ranks.filler
        return inputs

    # transformers looks some facts up by a class's name and module.
    methods = {"generate": generate, "prepare_inputs_for_generation": prepare}
    return type(base.__name__, (base,), {"__module__": base.__module__, **methods})


def keep_in_step(model: Any) -> None:
    first = parallel_layers(model)[0]
    ranks, body = first._ranks, model.base_model
    model.__class__, model._moeq_ranks = _generating_in_step(model.__class__), ranks
    if ranks.exchange == "all_reduce":
        body.register_forward_pre_hook(partial(_require_same_inputs, first), with_kwargs=True)
    body.register_forward_pre_hook(partial(_find_padding, ranks), with_kwargs=True)
    body.register_forward_hook(partial(_end_step, ranks), always_call=True)
