// Which GEMM kernels exist. Plain C++, shared by the kernels and by the planner.
#pragma once

#include <array>
#include <cstdint>

#include "layout/layout.hpp"

namespace moeq::cuda {

// What the tensor cores multiply.
enum class Operand : std::uint8_t { Fp8, Int8, Half, BFloat };

constexpr Operand operand_of(Codec codec) {
  switch (codec) {
    case Codec::Int4Fp8:
    case Codec::Fp8Fp8:
    case Codec::Fp8Block: return Operand::Fp8;
    case Codec::Int4Int8:
    case Codec::Int8Int8: return Operand::Int8;
    case Codec::BFloat: return Operand::BFloat;
    default: return Operand::Half;
  }
}

// Activations are stored in planes of 128 bytes per token. This many cover a tile's inputs.
constexpr int planes_per_tile(Operand operand) {
  return operand == Operand::Fp8 || operand == Operand::Int8 ? 1 : 2;
}
inline constexpr int kPlaneRowBytes = 128;

// The int4 decoders yield a multiple of the code. This factor, folded into the token's scale,
// undoes it.
constexpr float decoder_correction(Codec codec) {
  if (codec == Codec::Int4Fp8) return 256.0F;
  return codec == Codec::Int4Int8 ? 1.0F / 16 : 1.0F;
}

struct KernelShape {
  int warpgroups;           // That multiply. Two more warps copy.
  int tiles_per_warpgroup;  // Row tiles that each works on at once.
  int max_tokens;
  int blocks_per_sm;
  bool decodes_ahead;  // Decodes the next weights while its own wgmma runs.

  [[nodiscard]] constexpr int row_tiles() const { return warpgroups * tiles_per_warpgroup; }
  // Only whole warpgroups can hand their registers over.
  [[nodiscard]] constexpr bool moves_registers() const { return blocks_per_sm == 1; }
  [[nodiscard]] constexpr int threads() const {
    return (128 * warpgroups) + (moves_registers() ? 128 : 64);
  }
};

enum ShapeIndex : std::uint8_t {
  kNarrow,
  kStreaming,
  kFourWarpgroups,
  kThreeWarpgroups,
  kTwoTiles,
  kWidest,
  kGeneral
};

inline constexpr std::array kShapes = {
    KernelShape{1, 1, 32, 4, false},   // kNarrow: few weights still reach every SM.
    KernelShape{2, 1, 64, 2, false},   // kStreaming: nearest to the speed of memory.
    KernelShape{4, 1, 80, 1, false},   // kFourWarpgroups: hides the most decoding.
    KernelShape{3, 1, 128, 1, false},  // kThreeWarpgroups
    KernelShape{2, 2, 128, 1, false},  // kTwoTiles: copies the fewest tokens.
    KernelShape{2, 1, 192, 1, true},   // kWidest: decodes least often.
    KernelShape{2, 1, 128, 1, false},  // kGeneral: has registers and memory for every type.
};

constexpr bool has_kernel(Codec codec, int shape) {
  if (shape == kNarrow) return true;
  switch (codec) {
    case Codec::Int4Fp8: return shape != kTwoTiles && shape != kGeneral;
    case Codec::Int8Int8: return shape == kStreaming || shape == kTwoTiles;
    case Codec::Int4Int8:
    case Codec::Fp8Fp8:
    case Codec::Fp8Block: return shape == kStreaming || shape == kThreeWarpgroups;
    case Codec::Int4Half: return shape == kTwoTiles || shape == kGeneral;
    default: return shape == kGeneral;
  }
}

// Shared memory of one block: | stage 0 | stage 1 | ... | output staging |, and of one stage:
//
//   | full, empty barriers | work | token scales | weight tiles | tokens, plane by plane |
//   0                      16     128
struct StageLayout {
  static constexpr int kFull = 0;
  static constexpr int kEmpty = 8;
  static constexpr int kWork = 16;
  static constexpr int kTokenScales = 128;
  static constexpr int kSwizzleAlignment = 1024;

  static constexpr int weights_offset(const KernelShape& shape) {
    return static_cast<int>(round_up(kTokenScales + (4 * shape.max_tokens), 128));
  }

  static constexpr StageLayout of(const KernelShape& shape, const MatrixLayout& matrix,
                                  int tile_tokens) {
    constexpr int kSharedPerSm = 228 * 1024;
    constexpr int kReservedPerBlock = 1024;
    StageLayout layout;
    layout.tokens_offset = static_cast<int>(round_up(
        weights_offset(shape) + (shape.row_tiles() * matrix.tile_bytes), kSwizzleAlignment));
    layout.plane_bytes = tile_tokens * kPlaneRowBytes;
    layout.stage_bytes =
        layout.tokens_offset + (planes_per_tile(operand_of(matrix.codec)) * layout.plane_bytes);
    const int staging = shape.warpgroups * layout.plane_bytes;
    layout.stages =
        ((kSharedPerSm / shape.blocks_per_sm) - kReservedPerBlock - staging) / layout.stage_bytes;
    layout.staging_offset = layout.stages * layout.stage_bytes;
    layout.total_bytes = layout.staging_offset + staging;
    return layout;
  }

  int tokens_offset = 0;
  int plane_bytes = 0;
  int stage_bytes = 0;
  int stages = 0;
  int staging_offset = 0;
  int total_bytes = 0;
};

}  // namespace moeq::cuda
