"""`save_pretrained` and `num_parameters`, for a model that has moeq's layers."""

import copy
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
import wrapt
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import PreTrainedModel, remove_tied_weights_from_state_dict

from moeq import _core
from moeq._parallel.experts import ParallelExperts
from moeq._sizes import parse_size
from moeq._sources import Source, local_path
from moeq._torch import ops
from moeq._torch.devices import follow_thread_setting
from moeq._torch.modules import PackedModule

# Arguments of transformers' method, with the values that ask for nothing else than is done.
_HARMLESS = {
    "push_to_hub": False,
    "safe_serialization": True,
    "save_original_format": True,
    "state_dict": None,
    "variant": None,
}


def _packed_modules(model: Any) -> dict[str, PackedModule]:
    return {name: each for name, each in model.named_modules() if isinstance(each, PackedModule)}


def _write_floats(model: Any, packed: Mapping[str, PackedModule], folder: Path) -> None:
    """Under a checkpoint's names, and with a mark for each packed module."""
    own = {f"{name}.{entry}" for name in packed for entry in ("blocks", "layout")}

    class Floats(dict[str, torch.Tensor]):
        """It drops the blocks as they come, since those behind a cache are copies."""

        def __setitem__(self, name: str, tensor: torch.Tensor) -> None:
            if name not in own:
                super().__setitem__(name, tensor)

    state = {**model.state_dict(destination=Floats())}
    state = revert_weight_conversion(model, remove_tied_weights_from_state_dict(state, model))
    for name in packed:
        stored = model.hf_quantizer.stored_names[name]
        state[f"{stored}.weight"] = torch.empty(0, 0, dtype=torch.uint8)
    save_file({name: t.contiguous() for name, t in state.items()}, folder / "model.safetensors")

    config = copy.deepcopy(model.config)
    del config.quantization_config
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    config.save_pretrained(folder)
    settings = copy.deepcopy(model.generation_config)
    # A static cache goes with load_model's `decoding`, and not with the checkpoint.
    if "get_compiled_call" in vars(model):
        settings.cache_implementation = None
    settings.to_json_file(folder / "generation_config.json")


def _require_whole(model: Any, packed: Mapping[str, PackedModule]) -> None:
    known = getattr(getattr(model, "hf_quantizer", None), "stored_names", {})
    if not model.can_generate() or not packed.keys() <= known.keys():
        raise _core.Error(
            "save_pretrained: found a part of a model, or modules that were moved or added, "
            "expected a model as load_model returns it"
        )
    if any(isinstance(module, ParallelExperts) for module in packed.values()):
        raise _core.Error(
            "save_pretrained: found one rank's experts, expected a model without `parallel`"
        )
    if any(ops.layer_of(module._layout).shared_experts for module in packed.values()):
        raise _core.Error(
            "save_pretrained: found shared experts among the routed ones, "
            "expected a model without `fuse_shared_experts`"
        )


def _save_pretrained(
    model: Any,
    save_directory: Source,
    is_main_process: bool = True,
    *,
    max_shard_size: int | str | None = None,
    **others: object,
) -> None:
    for name, value in others.items():
        if name not in _HARMLESS or value is not _HARMLESS[name]:
            raise _core.Error(f"{name}: found this argument, expected none for a packed checkpoint")
    packed, target = _packed_modules(model), local_path(save_directory)
    _require_whole(model, packed)
    shard_bytes = None if max_shard_size is None else parse_size(max_shard_size)
    if not is_main_process:
        return
    target.mkdir(parents=True, exist_ok=True)
    if found := [*target.glob("config.json"), *target.glob("*.safetensors*")]:
        raise _core.Error(f"{found[0]}: found a checkpoint there, expected a folder without one")

    layers: list[tuple[str, _core.Layer, object]] = []
    for name, module in packed.items():
        stored = model.hf_quantizer.stored_names[name]
        layers.append((stored, ops.layer_of(module._layout), module._blocks_to_read()))
    # The folder may have a tokenizer already, and the core fills only empty ones.
    with tempfile.TemporaryDirectory(prefix=".moeq-", dir=target) as scratch:
        floats, written = Path(scratch, "floats"), Path(scratch, "packed")
        floats.mkdir()
        _write_floats(model, packed, floats)
        follow_thread_setting()
        _core.save_checkpoint(floats, layers, written, shard_bytes)
        for file in sorted(written.iterdir(), key=lambda file: file.name == "config.json"):
            file.replace(target / file.name)


def _save(plain: Callable[..., Any], model: Any, arguments: Any, settings: Any) -> Any:
    if _packed_modules(model):
        return _save_pretrained(model, *arguments, **settings)
    return plain(*arguments, **settings)


def _count(plain: Callable[..., int], model: Any, arguments: Any, settings: Any) -> int:
    only_trainable = arguments[0] if arguments else settings.get("only_trainable")
    packed = () if only_trainable else _packed_modules(model).values()
    own = sum(ops.layer_of(module._layout).parameters for module in packed)
    return plain(*arguments, **settings) + own


@cache
def wrap_methods() -> None:
    """On the class, since a method on the model would be a cycle that keeps its memory alive."""
    wrapt.wrap_function_wrapper(PreTrainedModel, "save_pretrained", _save)
    wrapt.wrap_function_wrapper(PreTrainedModel, "num_parameters", _count)
