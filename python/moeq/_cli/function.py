"""`moeq.quantize`. Its arguments go through the command's parser, so the two cannot differ."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from moeq import _core
from moeq._cli.arguments import parse
from moeq._cli.parser import UsageError
from moeq._cli.quantize import Job
from moeq._sources import Source, local_path


def _flags(name: str, value: object) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, bool) or value is None:
        return [flag] * bool(value)
    if isinstance(value, list):
        return [word for each in value for word in _flags(name, each)]
    if isinstance(value, os.PathLike):  # Never "self", or a name on the Hub.
        value = local_path(value).absolute()
    return [f"{flag}={value}"]


def quantize(
    source: Source,
    destination: Source,
    scheme: str | None = None,
    *,
    schemes: Mapping[str, str] | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    dense: str | None = None,
    group_size: int | None = None,
    hadamard: int | None = None,
    rounding: str | None = None,
    ignore: str | Sequence[str] = (),
    config: Source | Mapping[str, Any] | None = None,
    calibration: Source | None = None,
    calibration_tokens: int | None = None,
    static: bool = False,
    device: object = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    cache_dir: Source | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> dict[str, Any]:
    """Writes a quantized checkpoint, as `moeq quantize` does with the options of these names.

    `schemes` maps patterns to the schemes of the experts that they match. The result describes the
    checkpoint: its `bytes`, `bits_per_weight`, `layers` and `linears`.
    """
    given = {
        "scheme": [scheme, *(f"{pattern}={name}" for pattern, name in (schemes or {}).items())],
        "bits": bits,
        "size": size,
        "dense": dense,
        "group_size": group_size,
        "hadamard": hadamard,
        "rounding": rounding,
        "ignore": [ignore] if isinstance(ignore, str) else [*ignore],
        "config": json.dumps({**config}) if isinstance(config, Mapping) else config,
        "calibration": calibration,
        "calibration_tokens": calibration_tokens,
        "static": static,
        "device": device,
        "format": format,
        "max_shard_size": max_shard_size,
        "dry_run": dry_run,
        "revision": revision,
        "subfolder": subfolder or None,
        "cache_dir": cache_dir,
        "local_files_only": local_files_only,
    }
    words = [word for name, value in given.items() for word in _flags(name, value)]
    try:
        options = parse(["quantize", *words, "--", os.fspath(source), os.fspath(destination)])
        options.source, options.token = source, token
        plan = Job(options, lambda text: warnings.warn(text, stacklevel=1)).run()
    except UsageError as error:
        raise _core.Error(str(error)) from None
    return {key: plan[key] for key in ("bytes", "bits_per_weight", "layers", "linears")}
