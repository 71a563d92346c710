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

from moeq import _core
from moeq._terminal import one_line, prose

_EXPERTS = re.compile(r"(?:^|\.)layers\.(\d+)\.\w+\.experts$")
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


def _as_text(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers quotes a config's strings in its warnings."""
    return {prose(k): prose(v) if isinstance(v, str) else v for k, v in settings.items()}


def settings_of(checkpoint: _core.Model) -> dict[str, Any]:
    """All of config.json that is transformers' business."""
    return {
        key: value
        for key, value in json.loads(checkpoint.config, object_hook=_as_text).items()
        # An implementation can be the name of a kernel on the Hub, which transformers would run.
        if key not in ("quantization_config", "compression_config") and "_implementation" not in key
    }


def require_buildable(config: Any) -> None:
    """Some settings, such as RoPE's, are first looked at when a model is built from them."""
    small = copy.deepcopy(config)
    small.num_hidden_layers = 1
    with building, torch.device("meta"):
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(small)](small)


def build_config(checkpoint: _core.Model, quantization: dict[str, Any] | None) -> Any:
    """transformers' config, with these quantization settings in place of the checkpoint's."""
    settings = settings_of(checkpoint)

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
