"""What any engine needs of a checkpoint. The core reads and checks every tensor."""

import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, Self

import torch

from moeq import _core
from moeq._engines.experts import MovableExperts
from moeq._hub import Place
from moeq._parallel.shards import Shard, own_part, read_experts
from moeq._sources import (
    QuantizationRequest,
    could_be_hub_name,
    find_checkpoint,
    parse_quantization,
    warn_of_second_rounding,
    whole_model,
)
from moeq._terminal import one_line
from moeq._torch import ops
from moeq._torch.devices import check_device, follow_thread_setting
from moeq._torch.modules import Linear
from moeq._torch.tensors import read_as_floats, read_tensor

_DEFAULT_SCHEME = "w4afp8"

_LAYER = re.compile(r"\.layers\.(\d+)\.")
# The engines' names for modules that they fuse.
_FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
    "fused_qkv_a_proj_with_mqa": ["q_a_proj", "kv_a_proj_with_mqa"],
}


def layer_index(module: str) -> int | None:
    return int(match[1]) if (match := _LAYER.search(module)) else None


def refuse(features: Mapping[str, object]) -> None:
    for name, is_wanted in features.items():
        if is_wanted:
            raise _core.Error(f"found {name}, which moeq's plugin does not serve")


def require_version(package: str, known: str) -> None:
    """An engine's interfaces change with each minor version, and not always with an error."""
    if not (found := version(package)).startswith(f"{known}."):
        raise _core.Error(f"found {package} {found}, expected {known} for moeq's plugin")


def complete_config(hf_config: object) -> None:
    """A config that transformers wrote lacks these, and the engines would then route as in V2."""
    if getattr(hf_config, "model_type", None) == "deepseek_v3":
        implied = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
        for key, value in implied.items():
            setattr(hf_config, key, getattr(hf_config, key, value))


def add_empty_weight(linear: torch.nn.Module) -> None:
    """Models look at its dtype to choose kernels of their own. They have none for int32."""
    linear.register_buffer("weight", torch.empty(0, dtype=torch.int32), persistent=False)


class Partition(NamedTuple):
    """One rank's part of a linear layer, as the engines describe it."""

    own_inputs: int
    own_outputs: list[int]  # Of each module that is fused into it.
    inputs: int


class SideBySide(torch.nn.ModuleList):
    """Linear layers that the engine fuses, though their schemes differ."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([linear(x) for linear in self], dim=-1)


def _projections(mlp: str) -> list[str]:
    return [f"{mlp}.{name}_proj" for name in ("gate", "up", "down")]


class ServedCheckpoint:
    def __init__(self, folder: Path, quantization: QuantizationRequest) -> None:
        """A float checkpoint is quantized, by default as `moeq quantize` would."""
        follow_thread_setting()
        self.folder = folder
        self._model = _core.Model(folder, parse_quantization(quantization))
        if quantization is None and self._model.is_float:
            self._model = _core.Model(folder, parse_quantization(_DEFAULT_SCHEME))
        inventory = self._model.inventory()
        warn_of_second_rounding(self._model, self._model.sparse_layers)
        self._quantized = frozenset(inventory.linears)
        refuse({"a quantized lm_head": "lm_head" in self._quantized})
        unused = frozenset(inventory.unused)
        self._floats = [name for name in inventory.tensors if name not in unused]
        self._taken: set[str] = set()  # The linear modules that moeq runs.
        self._expanded: list[str] = []
        self._with_shared: dict[int, _core.LayerSource] = {}
        self._layers: set[int | None] = set()  # That this rank has.

    @classmethod
    def find(cls, model: str, place: Place, quantization: QuantizationRequest) -> Self:
        # An engine may have turned a name into its cached folder, and kept the revision.
        place = place if could_be_hub_name(model) else Place()
        return cls(find_checkpoint(model, place, whole_model(quantization)), quantization)

    @property
    def sparse_layers(self) -> list[int]:
        return self._model.sparse_layers

    def take_linear(self, name: str) -> list[str]:
        """The modules in one of the engine's linear layers, or none if it gets floats."""
        parent, _, leaf = name.rpartition(".")
        modules = [f"{parent}.{part}" for part in _FUSED.get(leaf, [leaf])]
        self._layers.add(layer_index(name))
        if self._quantized.isdisjoint(modules):
            return []
        if leaf == "kv_b_proj":  # DeepSeek's attention absorbs these weights, and needs floats.
            self._expanded.append(name)
            return []
        self._taken.update(modules)
        return modules

    def with_shared(self, layer: int, module: str) -> _core.LayerSource | None:
        """One in floats is left to the engine, which runs it as fast or faster."""
        if self._quantized.isdisjoint(_projections(module)):
            return None
        return self._model.experts(layer).with_shared(self._model, module)

    def take_shared(self, layer: int, module: str) -> int:
        """Makes the MLP `module` the layer's last experts if it can, and returns their number."""
        if (source := self.with_shared(layer, module)) is None:
            return 0
        self._with_shared[layer] = source
        self._taken.update(_projections(module))
        return ops.layer_of(source.layout).shared_experts

    def _source(self, layer: int) -> _core.LayerSource:
        return self._with_shared.get(layer) or self._model.experts(layer)

    def float_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """All that the engine loads by itself, once it has built the model."""
        # It would leave the weights of such a layer uninitialized, without a word.
        for module in sorted(self._quantized.difference(self._taken, self._expanded)):
            if layer_index(module) in self._layers:
                raise _core.Error(
                    f"{self.folder}: {one_line(module)}: found it quantized, expected floats: "
                    "the engine's model does not offer this layer to a plugin"
                )
        for name in self._floats:
            if not name.endswith(".weight") or name.removesuffix(".weight") not in self._taken:
                yield name, read_tensor(self._model, name)
        for module in self._expanded:
            yield f"{module}.weight", read_as_floats(self._model, module)

    def require_experts(self, layer: int, count: int, hidden: int, size: int) -> None:
        """An engine's options can change the config."""
        down = self._model.expert_block(layer, 0).matrices[-1]
        found, expected = (count, hidden, size), (self._model.num_experts, down.rows, down.columns)
        if found != expected:
            raise _core.Error(
                "{}: layer {}: found {} experts of {} x {} in the engine, expected the "
                "checkpoint's {} of {} x {}".format(self.folder, layer, *found, *expected)
            )

    def require_function(self, layer: int, departures: Mapping[str, object]) -> None:
        """moeq computes the family's own function. `departures` are the engine's from SwiGLU."""
        if self._model.has_plain_swiglu(layer):
            refuse(departures)

    def experts(
        self, layer: int, device: torch.device, shard: Shard, subset: Sequence[int] | None = None
    ) -> torch.nn.Module:
        return read_experts(self._source(layer), check_device(device), False, shard, subset)

    def own_experts(
        self, layer: int, shard: Shard, subset: Sequence[int] | None
    ) -> _core.LayerSource | None:
        """What `experts` would read, unless this rank has no hidden units."""
        return own_part(self._source(layer), shard, subset)

    def movable_experts(
        self, layer: int, device: torch.device, shard: Shard, own: Sequence[int], ranks: int
    ) -> MovableExperts:
        """For a balancer that moves experts among so many ranks."""
        source = self._model.experts(layer).shard(*shard)
        if source is None:
            raise _core.Error(
                f"{self.folder}: layer {layer}: found no hidden units for rank {shard[0]} of "
                f"{shard[1]}, expected some on every rank under EPLB"
            )
        return MovableExperts(source, own, ranks, check_device(device))

    def linear(
        self, modules: list[str], partition: Partition, shard: Shard, device: torch.device
    ) -> torch.nn.Module:
        """A bias is the engine's to add."""
        (rank, ranks), (own_inputs, own_outputs, inputs) = shard, partition
        columns = rank * own_inputs if own_inputs != inputs else 0, own_inputs

        def own_rows(module: str, count: int) -> tuple[str, int, int]:
            """Where there are fewer key heads than ranks, neighbouring ranks have the same one."""
            [matrix] = self._model.linear_block(module).matrices
            parts, rest = divmod(matrix.rows, count)
            if matrix.columns != inputs or rest or ranks % parts:
                raise _core.Error(
                    f"{self.folder}: {module}: found the shape [{matrix.rows}, {matrix.columns}], "
                    f"expected {inputs} inputs, and {count} outputs for each of {ranks} ranks"
                )
            return module, rank * parts // ranks * count, count

        def read(*parts: tuple[str, int, int]) -> Linear:
            source = self._model.linear_parts([*parts], *columns)
            return Linear(source.layout, check_device(device), False)._read(source)

        # A layer that is not split may be described by the sum of its modules' outputs.
        if len(own_outputs) < len(modules):
            own_outputs = [self._model.linear_block(name).matrices[0].rows for name in modules]
        parts = [own_rows(*pair) for pair in zip(modules, own_outputs, strict=True)]
        if sum(own_outputs) != sum(partition.own_outputs):
            raise _core.Error(
                f"{self.folder}: {modules[0]}: found {sum(own_outputs)} outputs, "
                f"expected {sum(partition.own_outputs)}"
            )
        return read(*parts) if self._model.can_fuse(modules) else SideBySide([*map(read, parts)])
