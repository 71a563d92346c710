"""A checkpoint's config, tokenizer and float tensors, as transformers takes them."""

import copy
import json
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moeq import _core
from moeq._terminal import one_line, prose

_EXPERTS = re.compile(r"(?:^|\.)layers\.(\d+)\.(?:\w+\.)?experts$")
_ROUTING_BIAS = "moe_statics.e_score_correction_bias"
_MOST_SUSPECTS = 200  # Of a config's keys. Real ones have under 100.

# While transformers builds a model, it changes PyTorch's default dtype and its own classes for the
# whole process. Two threads would take each other's changes for the state to go back to.
building = threading.RLock()


@contextmanager
def blaming(what: object) -> Iterator[None]:
    """transformers meets a bad setting with any kind of exception, and names no file."""
    try:
        yield
    except (_core.Error, MemoryError):
        raise
    except Exception as error:
        raise _core.Error(f"{what}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    said = " ".join(str(error).split())
    return one_line(f"found what transformers cannot take ({type(error).__name__}: {said})")


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise _core.Error(f"{path}: {error}; expected settings in JSON") from None
    if not isinstance(settings, dict):
        raise _core.Error(f"{path}: found a {type(settings).__name__}, expected a JSON object")
    return settings


def within_context(text_config: Any, length: int) -> int:
    return min(length, getattr(text_config, "max_position_embeddings", None) or length)


def load_tokenizer(folder: Path) -> Any:
    # Without its files, transformers makes up a tokenizer with an empty vocabulary.
    names: tuple[str, ...] = ("tokenizer.json", "tokenizer.model", "vocab.json")
    if not any((folder / name).exists() for name in names):
        raise _core.Error(f"{folder}: found no tokenizer, expected {' or '.join(names)}")
    names += ("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
    files = [folder / name for name in names if (folder / name).exists()]
    with blaming(f"{folder}: {' or '.join(file.name for file in files)}"):
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception:
            for file in files:
                if file.suffix == ".json":
                    _read_settings(file)
            raise


def _for_transformers(settings: dict[str, Any]) -> Any:
    """It has a spelling of its own for Infinity, and quotes a config's strings in its warnings."""
    if len(settings) == 1 and settings.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(settings["__float__"])
    return {
        prose(key): prose(value) if isinstance(value, str) else value
        for key, value in settings.items()
        # An implementation can be the name of a kernel on the Hub, which transformers would run.
        if key not in ("quantization_config", "compression_config") and "_implementation" not in key
    }


def settings_of(checkpoint: _core.Model) -> dict[str, Any]:
    """All of config.json that is transformers' business."""
    settings: dict[str, Any] = json.loads(checkpoint.config, object_hook=_for_transformers)
    return settings


def model_class(config: Any) -> Any:
    """The one with the vision tower, if the family has one."""
    with_images = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    classes = (
        with_images if type(config) in with_images else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return classes[type(config)]


def require_buildable(config: Any) -> None:
    """Some settings, such as RoPE's, are first looked at when a model is built from them."""
    small = copy.deepcopy(config)
    if _core.families()[config.model_type]:  # In others, a layer may depend on its neighbours.
        small.num_hidden_layers = 1
    with building, torch.device("meta"):
        model_class(small)(small)


def build_config(checkpoint: _core.Model, quantization: dict[str, Any] | None) -> Any:
    """transformers' config, with these quantization settings in place of the checkpoint's."""
    settings = settings_of(checkpoint)
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise _core.Error(
            f"{checkpoint.config_path}: model_type: found {settings['model_type']}, expected one "
            f"that transformers {transformers.__version__} has; a newer one is needed"
        )

    def build(without: str | None = None) -> Any:
        kept = {key: copy.deepcopy(value) for key, value in settings.items() if key != without}
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(kept)
        require_buildable(config)
        return config

    def is_to_blame(key: str) -> bool:
        try:
            build(without=key)
        except Exception:
            return False
        return True

    with building:
        try:
            config = build()
        except Exception as error:
            keys = " or ".join(filter(is_to_blame, [*settings][:_MOST_SUSPECTS]))
            parts = (checkpoint.config_path, one_line(keys), _reason(error))
            raise _core.Error(": ".join(str(part) for part in parts if part)) from None
    if quantization is not None:
        config.quantization_config = quantization
    return config


def read_generation_config(folder: Path, checkpoint: _core.Model) -> Any:
    """transformers would take a file that it cannot parse for a missing one, and lose its stops."""
    path = folder / "generation_config.json"
    if not path.exists():
        with blaming(checkpoint.config_path):
            return transformers.GenerationConfig.from_model_config(settings_of(checkpoint))
    with blaming(path):
        return transformers.GenerationConfig.from_dict(_read_settings(path))


def find_experts(model: Any) -> dict[int, str]:
    """The name of each layer's experts module."""
    matches = (_EXPERTS.search(name) for name, _ in model.named_modules())
    return {int(match[1]): match.string for match in matches if match}


def module_names(model: Any, stored: Iterable[str]) -> dict[str, str | None]:
    """For each linear module of a checkpoint, its name in the model. Many families' differ.

    It is None where transformers joins the module with others, or reorders its weights.
    """
    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    place = model.base_model_prefix, model.state_dict()

    def name_of(module: str) -> str | None:
        name, converter = rename_source_key(f"{module}.weight", renamings, converters, *place)
        return None if converter else name.removesuffix(".weight")

    return {module: name_of(module) for module in stored}


def wrong_shape(folder: Path, name: str, found: Any, expected: Any) -> _core.Error:
    return _core.Error(
        f"{folder}: {one_line(name)}: found the shape {list(found)}, expected {list(expected)}"
    )


def require_optional(folder: Path, name: str, stored: Iterable[str] = ()) -> None:
    """Refuses a missing tensor, unless it is ERNIE's routing bias, which is then zero.

    That is so only if no other layer has one in `stored`. The core's inventory has already refused
    a config that asks for it.
    """
    if not name.endswith(_ROUTING_BIAS) or any(other.endswith(_ROUTING_BIAS) for other in stored):
        raise _core.Error(f"{folder}: the tensor {name} is missing")
