"""moeq's schemes in Humming's terms, and plain quantizers that make its operands."""

from dataclasses import dataclass
from typing import Any

import torch

_WHOLE_ROW = 0


@dataclass(frozen=True)
class Mode:
    """The fields are those of Humming's compute configuration."""

    gemm_type: str
    use_m_major_input_scale: bool = False


MODES = {
    "indexed": Mode("indexed"),
    "contiguous": Mode("grouped_contiguous"),
    "contiguous, scales transposed": Mode("grouped_contiguous", True),
}


@dataclass(frozen=True)
class Quantized:
    """A matrix whose scales each cover an equal rectangle of its codes."""

    codes: torch.Tensor
    scales: torch.Tensor

    def values(self) -> torch.Tensor:
        down, across = self.scales.shape
        blocks = self.codes.float().view(down, len(self.codes) // down, across, -1)
        return (blocks * self.scales.float()[:, None, :, None]).view(self.codes.shape)


@dataclass(frozen=True)
class Grid:
    name: str  # Humming's.
    dtype: torch.dtype
    limit: int  # The magnitude that a block's largest value is mapped to.
    columns: int = _WHOLE_ROW
    rows: int = 1

    def quantize(self, matrix: torch.Tensor, scale_type: torch.dtype) -> Quantized:
        height, width = matrix.shape
        blocks = matrix.view(height // self.rows, self.rows, -1, self.columns or width)
        scales = (blocks.abs().amax(dim=(1, 3)) / self.limit).to(scale_type)
        codes = (blocks / scales.float()[:, None, :, None]).clamp_(-self.limit, self.limit)
        if not self.dtype.is_floating_point:
            codes = codes.round_().clamp_(max=self.limit - 1)
        return Quantized(codes.to(self.dtype).view(height, width), scales)


@dataclass(frozen=True)
class Format:
    weights: Grid
    inputs: Grid | None

    @property
    def modes(self) -> list[str]:
        # Transposing changes Humming's kernel only where a token has several scales.
        several = self.inputs is not None and self.inputs.columns != _WHOLE_ROW
        return [name for name, mode in MODES.items() if several or not mode.use_m_major_input_scale]

    @property
    def weight_schema(self) -> dict[str, Any]:
        return {
            "b_dtype": self.weights.name,
            "weight_scale_group_size": self.weights.columns,
            "weight_scale_group_size_n": self.weights.rows if self.weights.rows > 1 else 0,
        }

    @property
    def input_schema(self) -> dict[str, Any]:
        if self.inputs is None:
            return {"a_dtype": "bfloat16"}
        return {"a_dtype": self.inputs.name, "input_scale_group_size": self.inputs.columns}

    def quantize_weight(self, matrix: torch.Tensor) -> Quantized:
        scale_type = torch.float32 if self.weights.rows > 1 else torch.bfloat16
        return self.weights.quantize(matrix, scale_type)

    def quantize_input(self, matrix: torch.Tensor) -> Quantized:
        if self.inputs is None:
            return Quantized(matrix.bfloat16(), matrix.new_ones(len(matrix), 1))
        return self.inputs.quantize(matrix, torch.float32)

    def pack(self, weight: Quantized) -> torch.Tensor:
        """As Humming loads it: int32 words, low bits first, with integers offset to be unsigned."""
        codes = weight.codes.view(torch.uint8)
        if not self.weights.dtype.is_floating_point:
            codes = codes + self.weights.limit
        if self.weights.name == "uint4":
            codes = codes[:, 0::2] + 16 * codes[:, 1::2]
        return codes.contiguous().view(torch.int32)


# All 16 codes occur, as in moeq's weights. Humming has a separate path for weights without -8.
_INT4 = Grid("uint4", torch.int8, 8, columns=128)
_FP8 = ("float8e4m3", torch.float8_e4m3fn, 448)

FORMATS = {
    "w4afp8": Format(_INT4, Grid(*_FP8)),
    "w4a16": Format(_INT4, None),
    "w8a8": Format(Grid("uint8", torch.int8, 128), Grid("int8", torch.int8, 128)),
    "fp8-block": Format(Grid(*_FP8, columns=128, rows=128), Grid(*_FP8, columns=128)),
}
