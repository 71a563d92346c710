from collections.abc import Callable
from pathlib import Path

class Error(ValueError): ...

class Quantization:
    scheme: str
    dense: str
    hadamard_block: int | None
    ignore: list[str]
    rounding: str
    config: str

class Inventory:
    linears: list[str]
    tensors: list[str]

class Layer:
    experts: int
    inputs: int
    outputs: int
    bytes: int
    schemes: list[str]
    def __init__(self, layout: str, /) -> None: ...
    def describe_plan(self, tokens: int, top_k: int, device: int, /) -> str: ...
    def forward(
        self,
        x: object,
        topk_ids: object,
        topk_weights: object,
        y: object,
        blocks: object,
        allocate: Callable[[int], object],
        reference: bool,
        kernel_limit: int,
    ) -> None: ...

class LayerSource:
    layout: str
    @staticmethod
    def quantizing(gate_up: object, down: object, quantization: Quantization, /) -> LayerSource: ...
    @staticmethod
    def quantizing_linear(weight: object, scheme: str, /) -> LayerSource: ...
    def read_into(self, blocks: object, /) -> None: ...

class Model:
    config: str
    sparse_layers: list[int]
    renames_tensors: bool
    def __init__(self, path: Path, quantization: Quantization | None) -> None: ...
    def inventory(self) -> Inventory: ...
    def read_tensor(self, name: str, /) -> tuple[bytearray, str, list[int]]: ...
    def inspect(self) -> str: ...
    def experts(self, layer: int, /) -> LayerSource: ...
    def linear(self, module: str, /) -> LayerSource: ...

class Calibration:
    def observe(self, index: int, layer: Layer, /, *arrays: object) -> None: ...

def write_checkpoint(
    source: Path,
    target: Path,
    quantization: Quantization | None,
    format: str,
    progress: Callable[[int, int], None],
    calibrate: Callable[[], Calibration] | None,
) -> list[str]: ...
def plan_placement(
    loads: list[list[float]],
    ranks: int,
    slots_per_rank: int,
    nodes: int,
    groups: int,
    current: list[list[int]],
    /,
) -> list[list[int]]: ...
def plan_moves(
    current: list[int], wanted: list[int], ranks: int, nodes: int, /
) -> list[tuple[int, int]]: ...
def make_slot_map(source: LayerSource, slots: list[int], ranks: int, /) -> list[int]: ...
def slot_bytes(source: LayerSource, /) -> int: ...
def layout_of_slots(source: LayerSource, slots: int, ranks: int, /) -> str: ...
def read_into_slots(source: LayerSource, experts: list[int], blocks: object, /) -> None: ...
def find_own_slots(
    slot_map: object, loads: object, rank: int, topk_ids: object, slot_ids: object, /
) -> None: ...

class Dispatch:
    signature: list[int]
    message_bytes: int
    def __init__(self, layer: Layer, reference: bool, /, *tensors: object) -> None: ...
    @staticmethod
    def describe(signature: list[int], /) -> str: ...
    def route(self, rank: int, scratch: object, counts: object, /) -> None: ...
    def write(self, ends: object, messages: object, /) -> None: ...
    def read(self, messages: object, x: object, slot_ids: object, weights: object, /) -> None: ...
    def sum(self, replies: object, y: object, /) -> None: ...

def require_gpu(device: int, /) -> None: ...
