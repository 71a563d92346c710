"""One rank's experts, in slots whose contents the engine's balancer moves."""

from collections.abc import Sequence
from typing import Any

import torch

from moeq import _core
from moeq._torch import ops
from moeq._torch.devices import follow_thread_setting, wait_for
from moeq._torch.modules import Experts


class MovableExperts(Experts):
    """A balancer moves the rows of every parameter that has one for each slot.

    `rows` is the same memory as the blocks. Where experts differ in scheme, each slot has room for
    the largest, and `kinds` travels beside it to tell the kernels what the slot holds.
    """

    rows: torch.nn.Parameter
    kinds: torch.nn.Parameter | None

    def __init__(
        self, source: _core.LayerSource, own: Sequence[int], ranks: int, device: torch.device
    ) -> None:
        super().__init__(_core.layout_of_equal_slots(source, len(own), ranks), device, False)
        whole = ops.layer_of(source.layout)
        if whole.is_mixed:
            self.blocks.zero_()  # The balancer sends whole rooms.
        wait_for(self.blocks)
        follow_thread_setting()
        source.read_experts([*own], self._addresses[:, 0].tolist(), self.blocks)
        self.rows = torch.nn.Parameter(self.blocks.view(len(own), -1), requires_grad=False)
        kinds = self._addresses.new_tensor(whole.addresses)[[*own], 1:].contiguous()
        self.kinds = torch.nn.Parameter(kinds, requires_grad=False) if whole.is_mixed else None

    def _weights(self) -> tuple[Any, ...]:
        blocks, addresses = super()._weights()
        if self.kinds is not None:
            addresses = torch.cat([addresses[:, :1], self.kinds], dim=1)
        return blocks, addresses
