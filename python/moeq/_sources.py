"""Turns the arguments that name a checkpoint or a quantization into what the core takes."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from moeq import _core

Source = str | os.PathLike[str]
QuantizationRequest = str | Mapping[str, Any] | None

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = [
    "*.safetensors",
    "*.json",
    "adapter_model.bin",  # So that it is refused, as in a local folder.
    "*.txt",
    "*.model",
    "*.tiktoken",
    "*.jinja",
    "*.md",
    "*.py",
    "tokenizer*",
    "*[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*",
    "[Nn][Oo][Tt][Ii][Cc][Ee]*",
    "COPYING*",
    "*_POLICY*",
]
# Without these, if the repository has them, a snapshot is another model or none.
_HUB_ESSENTIALS = [
    "config.json",
    "adapter_config.json",
    "hf_quant_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
]
# The same weights once more, in other layouts.
_HUB_DUPLICATES = ["consolidated*", "original/*", "onnx/*"]


def could_be_hub_name(text: str) -> bool:
    return bool(_HUB_NAME.fullmatch(text)) and not local_path(text).exists()


def is_likely_mistyped(path: Path) -> bool:
    """Such a name is no business of the Hub's."""
    return path.parent.is_dir() or path.parent.is_symlink()


def local_path(path: Source) -> Path:
    # For an unknown user, Path.expanduser raises an error that does not name the path.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _cached(name: str, place: Mapping[str, Any]) -> Path | None:
    """transformers caches only the files that it reads, which is enough to run the model."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    with suppress(OSError, ValueError):
        if isinstance(try_to_load_from_cache(name, "config.json", **place), str):
            folder = snapshot_download(
                name, allow_patterns=_HUB_ESSENTIALS, local_files_only=True, **place
            )
            if any(Path(folder).glob("*.safetensors")):
                return Path(folder)
    return None


def find_checkpoint(
    source: Source, warn: Callable[[str], None] = lambda _: None, **place: str | None
) -> Path:
    """A local folder, or else a model on the Hugging Face Hub, downloaded to its cache.

    `warn` is told if the cached copy may lack side files. `place` may have the Hub's `revision`
    and `cache_dir`.
    """
    path = local_path(source)
    if not isinstance(source, str) or not could_be_hub_name(source):
        return path

    from huggingface_hub import snapshot_download

    hub: dict[str, Any] = {key: value for key, value in place.items() if value}
    cause = None
    if is_likely_mistyped(path):
        reason = (
            f"did not ask the Hub, since {path.parent} is a folder here; for the Hub's model, "
            "run from another folder"
        )
    else:
        try:
            return Path(
                snapshot_download(
                    source, allow_patterns=_HUB_FILES, ignore_patterns=_HUB_DUPLICATES, **hub
                )
            )
        except Exception as error:
            cause, reason = error, f"could not get it from the Hub: {' '.join(str(error).split())}"
    if folder := _cached(source, hub):
        warn(f"{source}: took the cached copy, which may lack side files, and {reason}")
        return folder
    raise _core.Error(f"{source}: found no such folder, and {reason}") from cause


def parse_quantization(request: QuantizationRequest) -> _core.Quantization | None:
    if request is None:
        return None
    quantization = _core.Quantization()
    if isinstance(request, Mapping):
        settings = dict(request)
        quantization.rounding = settings.pop("rounding", "")
        quantization.config = json.dumps(settings)
    elif isinstance(request, str) and request:
        quantization.scheme = request
    else:
        raise _core.Error(
            f"quantization: found {request!r}, expected a scheme name or a mix_quant dictionary"
        )
    return quantization


def warn_of_second_rounding(checkpoint: _core.Model, layers: Iterable[int]) -> None:
    """Python shows each such warning once."""
    if text := next(filter(None, map(checkpoint.second_rounding, layers)), None):
        warnings.warn(text, stacklevel=1)
