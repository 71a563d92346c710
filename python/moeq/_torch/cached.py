"""Experts that lie on the host, behind one cache on the GPU for all layers."""

from functools import partial
from typing import Any, NoReturn, Self
from weakref import WeakValueDictionary

import torch

from moeq import _core
from moeq._torch import ops
from moeq._torch.modules import PackedModule, dispatch, routed_inputs

# An operator takes only tensors, and a number would be a constant of the compiled layer. So each
# module has a tensor whose address names it.
_modules: "WeakValueDictionary[int, CachedExperts]" = WeakValueDictionary()


def _run(
    x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, key: torch.Tensor
) -> torch.Tensor:
    ops.refuse_tracing()
    module, x = _modules[key.data_ptr()], x.contiguous()
    y = torch.empty_like(x)
    inputs = x, topk_ids.contiguous(), topk_weights.contiguous()
    module._cache.forward(module._index, *inputs, y, key.new_empty)
    return y


_library = torch.library.Library("moeq", "FRAGMENT")
_library.define(
    "cached_experts(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor key) -> Tensor"
)
_operator = torch.ops.moeq.cached_experts.default
_library.impl(
    "cached_experts", partial(ops.run_for_autograd, _operator), "Autograd", with_keyset=True
)
for _device in ("CPU", "CUDA"):
    _library.impl("cached_experts", _run, _device)
torch.library.register_fake(_operator, lambda x, *_: x.new_empty(x.shape), lib=_library)


def _refuse(action: str) -> NoReturn:
    raise _core.Error(
        f"found experts behind a cache, expected them all on their device to {action}"
    )


class CachedExperts(PackedModule):
    """The routed experts of one layer. It is called as `Experts` is, and gives the same bits."""

    def __init__(
        self,
        layout: str,
        index: int,
        host: _core.HostExperts,
        cache: _core.ExpertCache,
        device: torch.device,
    ) -> None:
        torch.nn.Module.__init__(self)  # It has no buffer of blocks.
        self._layout, self._index, self._host, self._cache = layout, index, host, cache
        self._key = torch.empty(1, dtype=torch.uint8, device=device)
        self.num_experts, self.hidden_size = (
            ops.layer_of(layout).experts,
            ops.layer_of(layout).inputs,
        )
        _modules[self._key.data_ptr()] = self

    @property
    def blocks(self) -> NoReturn:  # type: ignore[override]
        """A change would reach only those experts that the cache does not hold."""
        _refuse("use their `blocks`; `state_dict` has a copy")

    def _blocks_to_read(self) -> torch.Tensor:
        if self._host.is_staged:
            raise _core.Error("found experts that stay in their files, expected them in memory")
        return self._host.blocks(self._index)

    def forward(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        expert_map: torch.Tensor | None = None,
    ) -> torch.Tensor:
        inputs = routed_inputs(x, topk_ids, topk_weights, expert_map)
        return dispatch(_operator, _run, inputs, (self._key,))

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        if function(self._key) is not self._key:
            _refuse("move them")
        return self

    def __getstate__(self) -> NoReturn:
        _refuse("copy them")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}blocks"] = self._blocks_to_read().clone()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if f"{prefix}blocks" in state:
            _refuse("overwrite them")


def behind_cache(
    layouts: list[str],
    host: _core.HostExperts,
    size: int,
    misses: _core.Misses,
    device: torch.device,
) -> list[CachedExperts]:
    cache = _core.ExpertCache(host, size, misses)
    return [CachedExperts(each, index, host, cache, device) for index, each in enumerate(layouts)]


def hit_rate(model: torch.nn.Module) -> float | None:
    """The share of the experts that calls have needed so far which were on the GPU already."""
    module = next((each for each in model.modules() if isinstance(each, CachedExperts)), None)
    if module is None or not (counts := module._cache.counts()).needed:
        return None
    # A long prompt also fetches experts that it turns out not to need.
    return max(0, 1 - counts.missed / counts.needed)
