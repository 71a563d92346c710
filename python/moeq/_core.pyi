from collections.abc import Callable
from enum import Enum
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
    unused: list[str]

class ExpertSummary:
    weights: int
    bytes: int
    scheme: str | None

class Activations(Enum):
    UNQUANTIZED = 0
    INT8 = 1
    FP8 = 2

class Layer:
    experts: int
    inputs: int
    outputs: int
    bytes: int
    schemes: list[str]
    addresses: list[tuple[int, int]]
    is_mixed: bool
    activations: Activations
    def __init__(self, layout: str, /) -> None: ...
    def describe_plan(self, tokens: int, top_k: int, device: int, /) -> str: ...
    def has_sort(self, tokens: int, top_k: int, device: int, /) -> bool: ...
    def forward(
        self,
        x: object,
        topk_ids: object,
        topk_weights: object,
        y: object,
        blocks: object,
        addresses: object,
        allocate: Callable[[int], object],
        reference: bool,
        stage_limit: int,
    ) -> None: ...

class LayerSource:
    layout: str
    @staticmethod
    def quantizing(gate_up: object, down: object, quantization: Quantization, /) -> LayerSource: ...
    @staticmethod
    def quantizing_linear(weight: object, scheme: str, /) -> LayerSource: ...
    def block_bytes(self, expert: int, /) -> int: ...
    def read_experts(self, experts: list[int], offsets: list[int], blocks: object, /) -> None: ...
    def read_into(self, blocks: object, /) -> None: ...

class Matrix:
    rows: int
    columns: int
    changes_inputs: bool
    def dequantize(self, weights: object, /) -> None: ...
    def simulate_inputs(self, rows: object, /) -> None: ...

class Block:
    matrices: list[Matrix]

class CompensatedMatrix:
    hadamard_block: int
    has_static_scale: bool
    static_headroom: float
    def rotate(self, rows: object, /) -> None: ...
    def panels(self, input_energy: object, /) -> list[list[int]]: ...
    def round_panel(
        self, panel: list[int], weights: object, feedback: object, cost: object, /
    ) -> None: ...
    def cover_inputs(self, rows: object, /) -> None: ...

class Model:
    num_experts: int
    config: str
    sparse_layers: list[int]
    config_path: Path
    def __init__(self, path: Path, quantization: Quantization | None) -> None: ...
    def inventory(self) -> Inventory: ...
    def read_tensor(self, name: str, /) -> tuple[bytearray, str, list[int]]: ...
    def inspect(self) -> str: ...
    def summarize_experts(self) -> ExpertSummary: ...
    def keep_as_stored(self) -> None: ...
    def verify(self, source: Model | None, progress: Callable[[int, int], None]) -> str: ...
    def expert_block(self, layer: int, expert: int, /) -> Block: ...
    def linear_block(self, module: str, /) -> Block: ...
    def experts(self, layer: int, /) -> LayerSource: ...
    def linear(self, module: str, /) -> LayerSource: ...

class Calibration:
    def __init__(
        self,
        round_expert: Callable[[int, int, list[Matrix], list[CompensatedMatrix | None]], None],
        static_scales: bool,
        inputs: str = "",
    ) -> None: ...

def common_name(name: str, /) -> str: ...
def target_names() -> list[str]: ...
def check_settings(quantization: Quantization, origin: str, /) -> None: ...
def write_checkpoint(
    source: Path,
    target: Path,
    quantization: Quantization | None,
    format: str,
    progress: Callable[[int, int], None],
    calibration: Calibration | None,
    warn: Callable[[str], None] | None = None,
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
def layout_of_slots(source: LayerSource, slots: int, ranks: int, /) -> str: ...
def assign_rooms(
    source: LayerSource, current: list[int], addresses: list[list[int]], wanted: list[int], /
) -> list[tuple[int, int]]: ...
def fingerprint(source: LayerSource, /) -> int: ...
def add_digest(data: object, seed: int, total: object, /) -> None: ...
def find_own_slots(
    slot_map: object, loads: object, rank: int, topk_ids: object, slot_ids: object, /
) -> None: ...

class Dispatch:
    signature: list[int]
    message_bytes: int
    def __init__(self, layer: Layer, /, *tensors: object) -> None: ...
    @staticmethod
    def describe(signature: list[int], /) -> str: ...
    def route(self, rank: int, scratch: object, counts: object, /) -> None: ...
    def write(self, ends: object, messages: object, /) -> None: ...
    def read(self, messages: object, x: object, slot_ids: object, weights: object, /) -> None: ...
    def sum(self, replies: object, y: object, /) -> None: ...

def require_gpu(device: int, /) -> None: ...
