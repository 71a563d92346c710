"""A placement and the loads that it was planned from, as a JSON file."""

import json
import os
import uuid
from pathlib import Path
from typing import NamedTuple

import torch

from moeq import _core
from moeq._terminal import one_line

_KIND = {"format": "moeq placement", "version": 1}


class Saved(NamedTuple):
    placement: torch.Tensor  # [layers, ranks, slots_per_rank]
    loads: torch.Tensor  # [layers, E]


def save(path: Path, saved: Saved) -> None:
    """The file is replaced in one step, so any number of ranks may write it at once."""
    text = json.dumps(_KIND | {name: ids.tolist() for name, ids in saved._asdict().items()})
    staged = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with staged.open("x") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)
    except OSError as error:
        staged.unlink(missing_ok=True)
        raise _core.Error(f"{one_line(str(path))}: {error.strerror}") from None


def _integers(content: dict[str, object], key: str, axes: int) -> torch.Tensor:
    try:
        values = torch.tensor(content.get(key), device="cpu")
        if values.dtype == torch.int64 and values.dim() == axes:
            return values
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise ValueError(f"{key}: expected a table of integers with {axes} axes")


def read(path: Path, layers: int, experts: int) -> Saved:
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or {key: content.get(key) for key in _KIND} != _KIND:
            raise ValueError(f"found another kind of file, expected {json.dumps(_KIND)}")
        saved = Saved(_integers(content, "placement", 3), _integers(content, "loads", 2))
        if saved.loads.shape != (layers, experts) or len(saved.placement) != layers:
            raise ValueError(
                f"found {len(saved.placement)} layers with loads of {[*saved.loads.shape]}, "
                f"expected {layers} layers of {experts} experts"
            )
        if saved.loads.min() < 0:
            raise ValueError(f"loads: found {int(saved.loads.min())}, expected counts")
    except (OSError, ValueError, RecursionError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise _core.Error(one_line(f"{path}: {reason}")) from None
    return saved
