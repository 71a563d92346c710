"""Planning which rank holds which experts."""

from typing import Any

import torch

from moeq import _core
from moeq._torch.devices import follow_thread_setting


def plan_placement(
    loads: Any,
    ranks: int,
    slots_per_rank: int,
    *,
    nodes: int = 1,
    groups: int = 1,
    current: Any = None,
) -> torch.Tensor:
    """From loads of [layers, E] to expert ids of [layers, ranks, slots_per_rank], on the CPU.

    The experts are cut into `groups` runs of equal length, and each stays on one of the `nodes`.
    Given the `current` placement, it moves few experts and no group.
    """
    loads = torch.as_tensor(loads, dtype=torch.float64)
    if loads.dim() != 2:
        raise _core.Error(f"loads: found the shape {[*loads.shape]}, expected [layers, experts]")
    shape = [len(loads), ranks, slots_per_rank]
    slots = []
    if current is not None:
        current = torch.as_tensor(current)
        if [*current.shape] != shape or current.dtype not in (torch.int32, torch.int64):
            raise _core.Error(
                f"current: found {current.dtype} of the shape {[*current.shape]}, "
                f"expected int32 or int64 of {shape}"
            )
        slots = current.flatten(1).tolist()
    follow_thread_setting()
    plan = _core.plan_placement(loads.tolist(), ranks, slots_per_rank, nodes, groups, slots)
    return torch.tensor(plan, device="cpu").view(shape)
