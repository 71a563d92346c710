"""Turns the arguments that name a checkpoint or a quantization into what the core takes."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moeq import _core

Source = str | os.PathLike[str]
QuantizationRequest = str | Mapping[str, Any] | None

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = [
    "*.safetensors",
    "*.json",
    "*.txt",
    "*.model",
    "*.tiktoken",
    "*.jinja",
    "*.md",
    "LICENSE*",
]
# The same weights once more, in other layouts.
_HUB_DUPLICATES = ["consolidated*", "original/*", "onnx/*"]


def find_checkpoint(source: Source) -> Path:
    """A local folder, or else a model on the Hugging Face Hub, downloaded to its cache."""
    path = Path(source).expanduser()
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source) or path.exists():
        return path

    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(source, allow_patterns=_HUB_FILES, ignore_patterns=_HUB_DUPLICATES)
        )
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise _core.Error(
            f"{source}: found no such folder, and could not get it from the Hub: {reason}"
        ) from error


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
