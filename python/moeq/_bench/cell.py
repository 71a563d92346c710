"""One measured configuration, and the checks that come with it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from moeq import _core
from moeq._bench.timing import Call
from moeq._torch import ops

# From the numbers of some rows to their right values, on the CPU.
Reference = Callable[[torch.Tensor], torch.Tensor]

_CHECKED_ROWS = 8
_REPEATS = 3


@dataclass(frozen=True)
class Cell:
    scheme: str
    model: str
    tokens: int
    microseconds: float
    floor_microseconds: float
    pytorch_microseconds: float | None
    distance: float  # Of the worst checked row from the reference back end.
    stage_microseconds: dict[str, float] = field(default_factory=dict)
    tiles: str = ""
    routing: str = ""


def describe_tiles(layout: str, tokens: int, top_k: int, device: torch.device) -> str:
    if device.type == "cpu":
        return ""
    return ops.layer_of(layout).describe_plan(tokens, top_k, device.index)


def sample_rows(count: int) -> torch.Tensor:
    return torch.linspace(0, count - 1, min(count, _CHECKED_ROWS)).long()


def worst_distance(output: torch.Tensor, rows: torch.Tensor, expected: torch.Tensor) -> float:
    """Of those rows from `expected`, or NaN if any value of the whole output is not finite."""
    errors = (output[rows].to(expected) - expected).norm(dim=1) / expected.norm(dim=1)
    return float(errors.max()) if output.isfinite().all() else float("nan")


def check_repeats(name: str, output: torch.Tensor, call: Call) -> None:
    for _ in range(_REPEATS):
        differing = int((call().view(torch.int16) != output.view(torch.int16)).sum())
        if differing:
            raise _core.Error(
                f"{name}, {len(output)} tokens: found {differing} values that changed from one "
                "call to the next, expected the same bits"
            )


def cpu_bound(layout: str) -> float:
    return 0.1 if ops.layer_of(layout).activations == _core.Activations.FP8 else 0.04


def check(name: str, output: torch.Tensor, layout: str, reference: Reference) -> float:
    """Returns the distance of the worst sampled row from the reference, and refuses a wrong one."""
    rows = sample_rows(len(output))
    distance = worst_distance(output, rows, reference(rows))
    # "Accuracy of the kernels" in the manual explains these distances.
    activations = ops.layer_of(layout).activations
    if output.is_cuda:
        bound = 0.008 if activations == _core.Activations.UNQUANTIZED else 0.03
    else:
        bound = cpu_bound(layout)
    if not distance <= bound:
        raise _core.Error(
            f"{name}, {len(output)} tokens: found a row at a distance of {distance:.3g} "
            f"from the reference, expected at most {bound}"
        )
    return distance
