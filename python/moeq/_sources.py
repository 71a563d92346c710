"""Turns the arguments that name a checkpoint or a quantization into what the core takes."""

import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from moeq import _core, _hub
from moeq._hub import Place

Source = str | os.PathLike[str]
QuantizationRequest = str | Mapping[str, Any] | None
Result = TypeVar("Result")
Warn = Callable[[str], None]

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def could_be_hub_name(text: str) -> bool:
    return bool(HUB_NAME.fullmatch(text)) and not local_path(text).exists()


def is_likely_mistyped(path: Path) -> bool:
    """Such a name is no business of the Hub's."""
    return path.parent.is_dir() or path.parent.is_symlink()


def local_path(path: Source) -> Path:
    # For an unknown user, Path.expanduser raises an error that does not name the path.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _local(source: Source, place: Place) -> Path | None:
    """None for a name on the Hub."""
    if isinstance(source, str) and could_be_hub_name(source):
        return None
    if place.revision not in (None, "main"):
        raise _core.Error(
            f"{source}: found the revision {place.revision!r} for a folder, expected a Hub name"
        )
    return local_path(source) / place.inner


def _require_hub_name(name: str) -> None:
    if is_likely_mistyped(path := local_path(name)):
        raise _hub.UnreachableError(
            f"did not ask the Hub, since {path.parent} is a folder here; for the Hub's model, "
            "run from another folder"
        )


def _cached(name: str, place: Place, reason: _hub.UnreachableError, warn: Warn) -> Path:
    if place.force_download or not (folder := _hub.cached(name, place)):
        raise _core.Error(f"{name}: found no such folder, and {reason}") from reason.__cause__
    warn(f"{name}: took the cached copy, which may lack side files, and {reason}")
    return folder


def _look_at_headers(
    name: str, place: Place, listing: _hub.Listing, look: Callable[[Path], Result]
) -> Result:
    with tempfile.TemporaryDirectory(prefix="moeq-") as folder:
        listing.write_headers(Path(folder))
        try:
            return look(Path(folder))
        except _core.Error as error:
            raise _core.Error(str(error).replace(folder, str(name / place.inner))) from None


def whole_model(quantization: QuantizationRequest = None) -> Callable[[Path], object]:
    """The judge of a checkpoint that is loaded whole."""
    return lambda folder: _core.Model(folder, parse_quantization(quantization)).inventory()


def find_checkpoint(
    source: Source,
    place: Place | None = None,
    judge: Callable[[Path], object] | None = None,
    warn: Warn = lambda _: None,
) -> Path:
    """A local folder, or else a model on the Hugging Face Hub, downloaded to its cache.

    Before any weight is downloaded, `judge` gets a folder with the config and the headers, and may
    refuse it. `warn` is told if the cached copy may lack side files.
    """
    place = place or Place()
    if folder := _local(source, place):
        return folder
    name = str(source)
    try:
        _require_hub_name(name)
        # The files themselves are checked in any case, so only a refusal counts here.
        with suppress(_core.ValuesNeeded, _hub.UnreachableError):
            if not (listing := _hub.Listing(name, place)).has_all_weights_cached():
                _look_at_headers(name, place, listing, judge or whole_model())
        return _hub.download(name, place)
    except _hub.UnreachableError as reason:
        return _cached(name, place, reason, warn)


def examine(
    source: Source, place: Place, look: Callable[[Path], Result], warn: Warn = lambda _: None
) -> Result:
    """What `look` makes of a checkpoint, for which no weight is downloaded."""
    if folder := _local(source, place):
        return look(folder)
    name = str(source)
    try:
        _require_hub_name(name)
        return _look_at_headers(name, place, _hub.Listing(name, place), look)
    except _hub.UnreachableError as reason:
        return look(_cached(name, place, reason, warn))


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
