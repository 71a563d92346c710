"""One measured configuration, and the check that comes with it."""

from dataclasses import dataclass, field

import torch

from moeq import _core, _ops

_CHECKED_ROWS = 8


@dataclass(frozen=True)
class Cell:
    scheme: str
    model: str
    tokens: int
    microseconds: float
    floor_microseconds: float
    pytorch_microseconds: float
    distance: float  # Of the worst checked row from the reference back end.
    stage_microseconds: dict[str, float] = field(default_factory=dict)
    tiles: str = ""


def has_8_bit_products(layout: str) -> bool:
    return "a16" not in _ops.layer_of(layout).schemes[0]


def describe_tiles(layout: str, tokens: int, top_k: int, device: torch.device) -> str:
    if device.type == "cpu":
        return ""
    return _ops.layer_of(layout).describe_plan(tokens, top_k, device.index)


def check(
    name: str,
    output: torch.Tensor,
    inputs: tuple[torch.Tensor, ...],
    host_blocks: torch.Tensor,
    layout: str,
) -> float:
    """Returns the distance of the worst sampled row from the reference, and refuses a wrong one."""
    rows = torch.linspace(0, len(output) - 1, _CHECKED_ROWS).long().unique()
    x, *routing = (tensor[rows].cpu() for tensor in inputs)
    ids, weights = routing or (None, None)
    expected = _ops.run(x.float(), ids, weights, host_blocks, layout, True)
    errors = (output[rows].cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    distance = float(errors.max()) if output.isfinite().all() else float("nan")
    # "Accuracy of the kernels" in the manual explains these distances.
    bound = (0.03 if has_8_bit_products(layout) else 0.008) if output.is_cuda else 0.1
    if not distance <= bound:
        raise _core.Error(
            f"{name}, {len(output)} tokens: found a row at a distance of {distance:.3g} "
            f"from the reference, expected at most {bound}"
        )
    return distance
