"""What any engine needs of a checkpoint. The core reads and checks every tensor."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from moeq import _core
from moeq._parallel.shards import Shard, read_experts
from moeq._sources import QuantizationRequest, parse_quantization
from moeq._torch.devices import check_device, follow_thread_setting
from moeq._torch.modules import Linear
from moeq._torch.tensors import read_tensor

_DEFAULT_SCHEME = "w4afp8"

Rows = tuple[str, int, int]  # A module, its first row, and how many.


class LocalExperts(torch.nn.Module):
    """Takes the layer's ids, and skips those of other ranks' experts."""

    _places: torch.Tensor

    def __init__(self, experts: torch.nn.Module, places: list[int], device: torch.device) -> None:
        super().__init__()
        self.experts = experts
        # The id -1, which engines give to padding, finds the last entry.
        table = torch.tensor([*places, -1], dtype=torch.int32, device=device)
        self.register_buffer("_places", table, persistent=False)

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.experts(x, self._places[ids], weights)
        return y


class SideBySide(torch.nn.ModuleList):
    """Linear layers that the engine fuses, though their schemes differ."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([linear(x) for linear in self], dim=-1)


class ServedCheckpoint:
    def __init__(self, folder: Path, quantization: QuantizationRequest) -> None:
        """A float checkpoint is quantized, by default as `moeq quantize` would."""
        follow_thread_setting()
        self.folder = folder
        self._model = _core.Model(folder, parse_quantization(quantization))
        if quantization is None and self._model.is_float:
            self._model = _core.Model(folder, parse_quantization(_DEFAULT_SCHEME))
        inventory = self._model.inventory()
        self.quantized_linears = frozenset(inventory.linears)
        unused = frozenset(inventory.unused)
        self._floats = [name for name in inventory.tensors if name not in unused]

    def float_tensors(self, taken: set[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """All that the engine loads by itself. `taken` are the linear modules that moeq runs."""
        for name in self._floats:
            if not name.endswith(".weight") or name.removesuffix(".weight") not in taken:
                yield name, read_tensor(self._model, name)

    def require_experts(self, layer: int, count: int, hidden: int, size: int) -> None:
        """An engine's options can change the config."""
        down = self._model.expert_block(layer, 0).matrices[-1]
        found, expected = (count, hidden, size), (self._model.num_experts, down.rows, down.columns)
        if found != expected:
            raise _core.Error(
                "{}: layer {}: found {} experts of {} x {} in the engine, expected the "
                "checkpoint's {} of {} x {}".format(self.folder, layer, *found, *expected)
            )

    def experts(
        self, layer: int, device: torch.device, shard: Shard, places: list[int] | None
    ) -> torch.nn.Module:
        """`places` has each expert's place on this rank, or -1. Without it, the rank has all."""
        device, source = check_device(device), self._model.experts(layer)
        if places is None:
            return read_experts(source, device, False, shard)
        own = sorted((e for e, place in enumerate(places) if place >= 0), key=places.__getitem__)
        return LocalExperts(read_experts(source, device, False, shard, own), places, device)

    def shape_of(self, module: str) -> tuple[int, int]:
        [matrix] = self._model.linear_block(module).matrices
        return matrix.rows, matrix.columns

    def linear(
        self, parts: Sequence[Rows], columns: tuple[int, int], device: torch.device
    ) -> torch.nn.Module:
        """`columns` are the first input and their number. A bias is the engine's to add."""

        def read(own: Sequence[Rows]) -> Linear:
            source = self._model.linear_parts([*own], *columns)
            return Linear(source.layout, check_device(device), False)._read(source)

        if self._model.can_fuse([module for module, _, _ in parts]):
            return read(parts)
        return SideBySide([read([part]) for part in parts])
