"""The quantizer that puts moeq's layers into a transformers model. Importing this registers it.

transformers builds the model and puts its float tensors in place. The core reads them, and all that
is quantized, none of which passes through transformers' converters, which expand or misread it.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moeq import _core
from moeq._hf.callers import adapt_callers
from moeq._hf.offloading import cache_bytes
from moeq._hf.pretrained import (
    build_config,
    find_experts,
    module_names,
    require_optional,
    wrong_shape,
)
from moeq._hf.shared_experts import fuse
from moeq._parallel.experts import ParallelExperts
from moeq._parallel.ranks import Ranks
from moeq._sources import QuantizationRequest, parse_quantization
from moeq._terminal import one_line
from moeq._torch import offload, ops
from moeq._torch.devices import follow_thread_setting
from moeq._torch.modules import Experts, Linear, PackedModule, is_reference
from moeq._torch.offload import Offload
from moeq._torch.tensors import read_as_floats, read_tensor

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")

# What says where the experts are, how many, how large and what they compute, in any family.
_EXPERT_SETTINGS = (
    "decoder_sparse_step",
    "expert_ffn_hidden_size",
    "expert_swiglu_limit_list",
    "first_k_dense_replace",
    "hidden_act",
    "hidden_activation",
    "hidden_size",
    "layers_block_type",
    "mlp_hidden_act",
    "mlp_only_layers",
    "model_type",
    "moe_intermediate_size",
    "moe_latent_size",
    "moe_layer_end_index",
    "moe_layer_interval",
    "moe_layer_start_index",
    "moe_num_experts",
    "n_routed_experts",
    "num_experts",
    "num_local_experts",
    "swiglu_alpha",
    "swiglu_limit",
    "swiglu_limits",
    "text_config",
)


def require_stored_experts(folder: Path, stored: Any, settings: Mapping[str, Any]) -> None:
    """Refuses settings that contradict the experts of the config `stored`."""
    own_size = () if hasattr(stored, "moe_intermediate_size") else ("intermediate_size",)
    for key in (*_EXPERT_SETTINGS, *own_size):
        if key in settings and settings[key] != getattr(stored, key, settings[key]):
            raise _core.Error(
                f"{key}: found {settings[key]!r}, expected {getattr(stored, key)!r}, "
                f"which the experts in {folder} are stored for"
            )


class StandIns(Protocol):
    """Makes modules that hold no weights, for a model that is not to be held whole."""

    def experts(self, layer: int) -> torch.nn.Module: ...
    def linear(
        self, module: str, plain: torch.nn.Linear, is_quantized: bool
    ) -> torch.nn.Module: ...


class Loading(NamedTuple):
    folder: Path
    checkpoint: _core.Model
    inventory: _core.Inventory
    ranks: Ranks | None = None
    tensors: dict[str, Any] | None = None  # That transformers is about to load.
    stand_ins: StandIns | None = None
    offload: tuple[Offload, torch.device] | None = None  # If the experts may get a cache there.
    fuses_shared_experts: bool = False


# From load_model to the quantizer. The config cannot carry it, since that is copied as JSON.
current_loading: ContextVar[Loading | None] = ContextVar("loading", default=None)


@register_quantization_config("moeq")
class MoeqConfig(QuantizationConfigMixin):
    """The core reads config.json itself. This only carries what load_model was asked for."""

    def __init__(
        self, quantization: QuantizationRequest = None, backend: str = "auto", **stored: Any
    ) -> None:
        self.quant_method = "moeq"
        self.quantization = quantization
        self.backend = backend


@register_quantizer("moeq")
class MoeqQuantizer(HfQuantizer):
    requires_calibration = False
    is_trainable = False
    is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        """Not by transformers' own code. saving.py takes its place."""
        return False

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise _core.Error("found a distributed_config, expected load_model's `parallel`")
        # Not above: this file is imported while transformers' models are still being defined.
        from moeq._hf.saving import wrap_methods

        wrap_methods()
        # All that is left to transformers is float. For a quantized checkpoint it would not convert
        # the tensors that it renames, such as Mixtral's router, to the model's dtype.
        self.pre_quantized = False
        loading = current_loading.get()
        # For a call of from_pretrained that is not load_model's.
        self._own_loading = None
        if loading is None:
            loading = self._own_loading = self._open(model.config, checkpoint_files)
        self._folder, checkpoint, inventory, ranks, tensors, self._stand_ins, cache, fuses = loading
        self._sources: dict[str, _core.LayerSource] = {}
        self.stored_names: dict[str, str] = {}  # Of each packed module, or of its expert 0.
        fused = tuple(f"{name}." for name in self._replace_experts(model, checkpoint, ranks, fuses))
        if tensors:
            for name in [name for name in tensors if name.startswith(fused)]:
                del tensors[name]
        experts = dict(self._sources)
        linears = [name for name in inventory.linears if not name.startswith(fused)]
        self._replace_linears(model, checkpoint, linears, tensors)
        self._read_cached: Callable[[], Iterable[tuple[str, PackedModule]]] = tuple
        if cache and (size := cache_bytes(model, experts, *cache)) is not None:
            self._leave_on_host(model, experts, size, *cache)
        if self._stand_ins and tensors:
            _replace_float_linears(model, self._stand_ins, tensors)
        # With a quantizer at work, transformers 5.17 does not check shapes.
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            r"\.experts\.",
            *(rf"{re.escape(name)}\." for name in inventory.linears),
            *(re.escape(name) for name in inventory.unused if ".experts." not in name),
            r"[\x00-\x1f\x7f-\x9f]",  # Its report would send these to the terminal.
        }

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name, tensor in model.state_dict().items():
            if tensor.shape != self._shapes.get(name, tensor.shape):
                raise wrong_shape(self._folder, name, tensor.shape, self._shapes[name])
        model.requires_grad_(False)
        loading, self._own_loading = self._own_loading, None
        if loading is not None:
            self._read_floats(model, loading)
            self.read_blocks(model)

    def _leave_on_host(
        self,
        model: Any,
        experts: dict[str, _core.LayerSource],
        size: int,
        asked: Offload,
        device: torch.device,
    ) -> None:
        for name in experts:
            del self._sources[name]
            # transformers would give its buffers memory on the device.
            model.set_submodule(name, torch.nn.Module())
        self._read_cached = lambda: zip(
            experts,
            asked.read([*experts.values()], size, device, offload.pinnable_bytes()),
            strict=True,
        )

    def read_blocks(self, model: Any) -> None:
        read_cached, self._read_cached = self._read_cached, tuple
        for name, module in read_cached():
            model.set_submodule(name, module.eval())
        while self._sources:
            name, source = self._sources.popitem()
            model.get_submodule(name)._read(source)

    def _read_floats(self, model: Any, loading: Loading) -> None:
        """In place of transformers' own, which nothing has checked, and which map the file."""
        stored = {_core.common_name(name): name for name in loading.inventory.tensors}
        prefix = "model." if model.base_model is model else ""
        names_of: dict[torch.Tensor, list[str]] = {}  # A tied tensor has two.
        for name, tensor in model.state_dict(keep_vars=True).items():
            names_of.setdefault(tensor, []).append(prefix + name)
        for tensor, names in names_of.items():
            if tensor.is_meta:
                raise _core.Error(
                    f"device_map: found {names[0]} offloaded, expected all weights on their devices"
                )
            found = [stored[name] for name in map(_core.common_name, names) if name in stored]
            for name in found:
                tensor.data = read_tensor(loading.checkpoint, name).to(tensor.device, tensor.dtype)
            # The head of another task is no part of the checkpoint.
            if not found and names[0].startswith(("model.", "lm_head.")):
                require_optional(self._folder, names[0], stored)
                tensor.zero_()

    def _open(self, config: Any, files: list[str] | None) -> Loading:
        if not files:
            raise _core.Error("found a state dict, expected a checkpoint folder")
        folder = Path(files[0]).parent
        follow_thread_setting()
        checkpoint = _core.Model(folder, parse_quantization(self.quantization_config.quantization))
        checkpoint.require_architecture("from_pretrained; load_model opens every family")
        require_stored_experts(folder, build_config(checkpoint, None), config.to_dict())
        return Loading(folder, checkpoint, checkpoint.inventory())

    def _install(
        self, model: Any, name: str, make: Callable[..., PackedModule], source: _core.LayerSource
    ) -> Any:
        module = make(torch.device("meta"), is_reference(self.quantization_config.backend))
        model.set_submodule(name, module)
        self._sources[name] = source
        return module

    def _replace_experts(
        self, model: Any, checkpoint: _core.Model, ranks: Ranks | None, fuses: bool
    ) -> list[str]:
        """Returns the stored names of the shared experts that have joined them."""
        found = find_experts(model)
        # A model may leave out the last layers.
        layers = model.config.get_text_config().num_hidden_layers
        if not found or sorted(found) != [n for n in checkpoint.sparse_layers if n < layers]:
            raise _core.Error(
                f"num_hidden_layers: found {layers}, with experts in the layers {sorted(found)}, "
                f"expected them in {checkpoint.sparse_layers} as in {self._folder}"
            )
        adapt_callers(model, found.values())
        if self._stand_ins:
            for layer, name in found.items():
                model.set_submodule(name, self._stand_ins.experts(layer))
            return []
        self.stored_names |= {name: checkpoint.expert_name(n, 0) for n, name in found.items()}
        sources = {layer: checkpoint.experts(layer) for layer in sorted(found)}
        if ranks is None:
            fused = {
                n: own for n in sources if fuses and (own := fuse(model, found[n], checkpoint, n))
            }
            sources |= {layer: source for layer, (source, _) in fused.items()}
            for layer, source in sources.items():
                self._install(model, found[layer], partial(Experts, source.layout), source)
            return [name for _, name in fused.values()]
        experts = ops.layer_of(sources[min(sources)].layout).experts
        placements = ranks.first_placements(len(sources), experts)
        for (layer, source), start in zip(sources.items(), placements, strict=True):
            make = partial(ParallelExperts, layer, source, start, ranks)
            self._install(model, found[layer], make, source)
        return []

    def _replace_linears(
        self,
        model: Any,
        checkpoint: _core.Model,
        stored_names: list[str],
        tensors: dict[str, Any] | None,
    ) -> None:
        modules = dict(model.named_modules())
        layers = model.config.get_text_config().num_hidden_layers
        for stored, name in module_names(model, stored_names).items():
            if name is None and tensors is not None:
                tensors[f"{stored}.weight"] = read_as_floats(checkpoint, stored)
                continue
            name = name or stored
            # A model may leave out its head or its last layers.
            layer = _LAYER.search(name)
            if name not in modules and (int(layer[1]) >= layers if layer else name == "lm_head"):
                continue
            plain = modules.get(name)
            if not isinstance(plain, torch.nn.Linear):
                raise _core.Error(
                    f"{self._folder}: {one_line(stored)}: the model has no such linear layer"
                )
            # As in transformers, a head that the file has counts for more than the config.
            if name == "lm_head":
                model.config.tie_word_embeddings = False
                model.all_tied_weights_keys.pop("lm_head.weight", None)
            source = checkpoint.linear(stored)
            layout = ops.layer_of(source.layout)
            if (shape := (layout.outputs, layout.inputs)) != plain.weight.shape:
                raise wrong_shape(self._folder, stored, shape, plain.weight.shape)
            if self._stand_ins:
                model.set_submodule(name, self._stand_ins.linear(stored, plain, True))
            else:
                self.stored_names[name] = stored
                self._install(model, name, partial(Linear, source.layout), source).bias = plain.bias


def _replace_float_linears(model: Any, stand_ins: StandIns, tensors: dict[str, Any]) -> None:
    modules = dict(model.named_modules())
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    unread = (name for name, tensor in tensors.items() if not isinstance(tensor, torch.Tensor))
    weights = [name.removesuffix(".weight") for name in unread if name.endswith(".weight")]
    for stored, name in module_names(model, weights).items():
        plain = modules.get(name)
        if type(plain) is torch.nn.Linear and f"{name}.weight" not in tied:
            model.set_submodule(name, stand_ins.linear(stored, plain, False))
            del tensors[f"{stored}.weight"]
