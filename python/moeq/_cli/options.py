"""What several commands make of their options."""

import argparse
from typing import TYPE_CHECKING

from moeq._hub import Place
from moeq._sources import local_path

if TYPE_CHECKING:
    import torch

TOKENS = 16384


def place_of(options: argparse.Namespace, prefix: str = "") -> Place:
    """With the prefix "against_", that of the source."""
    revision, subfolder = (getattr(options, prefix + name) for name in ("revision", "subfolder"))
    cache = options.cache_dir and local_path(options.cache_dir)
    return Place(revision, subfolder, cache, options.token, options.local_files_only)


def linear_algebra_device(options: argparse.Namespace) -> "torch.device":
    """Calibrating and evaluating need only PyTorch's BLAS, so any GPU will do."""
    import torch

    from moeq._torch.devices import parse_device

    return parse_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def require(options: argparse.Namespace, needed: str, *dependents: str) -> None:
    """Refuses options that would do nothing without another."""
    for name in dependents:
        value = getattr(options, name)
        if value is not None and value is not False and getattr(options, needed) is None:
            options.parser.error(f"--{name.replace('_', '-')} needs --{needed}")
