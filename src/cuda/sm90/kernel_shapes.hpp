// Which GEMM kernels exist. Plain C++, shared by the kernels and by the planner.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/common/codec.hpp"

namespace moeq::cuda::sm90 {

struct KernelShape {
  int warpgroups;           // That multiply. Two more warps copy.
  int tiles_per_warpgroup;  // Row tiles that each works on at once. Two are for block FP8.
  int max_tokens;
  int ctas_per_sm;
  bool decodes_ahead;  // Decodes the next weights while its own wgmma runs.
  bool halves_tokens;  // Scales the sums of the first half while the second is multiplied.

  [[nodiscard]] constexpr int row_tiles() const { return warpgroups * tiles_per_warpgroup; }
  // Only whole warpgroups can hand their registers over.
  [[nodiscard]] constexpr bool moves_registers() const { return ctas_per_sm == 1; }
  [[nodiscard]] constexpr int threads() const {
    return (128 * warpgroups) + (moves_registers() ? 128 : 64);
  }
  // What the copying warpgroup keeps, if it hands the rest over.
  [[nodiscard]] constexpr int copy_registers() const { return warpgroups == 2 ? 24 : 32; }
  // Of each multiplying thread. They come in multiples of 8.
  [[nodiscard]] constexpr int registers() const {
    const int at_launch = 65536 / (ctas_per_sm * threads()) / 8 * 8;
    if (!moves_registers()) return at_launch;
    return ((at_launch * (warpgroups + 1)) - copy_registers()) / warpgroups / 8 * 8;
  }
};

enum ShapeIndex : std::uint8_t {
  kNarrow,
  kStreaming,
  kLone,
  kFourAhead,
  kFourWarpgroups,
  kThreeAhead,
  kThreeWide,
  kThreeWarpgroups,
  kTwoTiles,
  kWidest,
  kAhead,
  kThreeNarrow,
  kGeneral
};

inline constexpr std::array kShapes = {
    KernelShape{1, 1, 32, 4, false, false},   // kNarrow: few weights still reach every SM.
    KernelShape{2, 1, 64, 2, false, false},   // kStreaming: copies half the tokens of that.
    KernelShape{1, 1, 64, 2, true, false},    // kLone: the shortest step, for one item to an SM.
    KernelShape{4, 1, 96, 1, true, false},    // kFourAhead: hides the most decoding.
    KernelShape{4, 1, 128, 1, false, false},  // kFourWarpgroups
    KernelShape{3, 1, 192, 1, true, false},   // kThreeAhead: the largest item, with fp16 sums.
    KernelShape{3, 1, 192, 1, false, false},  // kThreeWide: the same, for nothing to decode.
    KernelShape{3, 1, 128, 1, false, false},  // kThreeWarpgroups
    KernelShape{2, 2, 144, 1, false, false},  // kTwoTiles: loads the fewest scales of tokens.
    KernelShape{2, 1, 192, 1, false, true},   // kWidest: decodes least often.
    KernelShape{2, 1, 128, 1, true, true},    // kAhead: the most overlap within a warpgroup.
    KernelShape{3, 1, 96, 1, false, false},   // kThreeNarrow: has registers for 16-bit weights.
    KernelShape{2, 1, 128, 1, false, false},  // kGeneral: has registers and memory for every type.
};

constexpr bool has_kernel(Codec codec, int shape) {
  const auto among = [&](auto... shapes) { return ((shape == shapes) || ...); };
  switch (codec) {
    case Codec::Int4Fp8:
    case Codec::TwoLevel:
      return among(kNarrow, kStreaming, kFourAhead, kFourWarpgroups, kThreeAhead);
    case Codec::Int8Int8: return among(kNarrow, kStreaming, kThreeWide);
    case Codec::Fp8Block: return among(kNarrow, kLone, kThreeWarpgroups, kTwoTiles, kAhead);
    case Codec::Int4Half:
    case Codec::Int4Half64:
    case Codec::Int4Half32:
    case Codec::Mxfp4Half:
    case Codec::Nvfp4Half: return among(kNarrow, kThreeNarrow, kWidest);
    case Codec::Int4Int8:
    case Codec::Fp8Fp8: return among(kNarrow, kStreaming, kThreeWarpgroups);
    case Codec::Int4Half16:
    case Codec::Int8Half:
    case Codec::Fp8Half:
    case Codec::Half:
    case Codec::BFloat: break;
  }
  return among(kNarrow, kGeneral);
}

// Each CTA costs 1 KiB more than it asks for. A little is left for the small kernels, so that
// they can start early.
constexpr int shared_bytes_per_cta(int ctas_per_sm) { return ((226 * 1024) / ctas_per_sm) - 1024; }

// Up to this many tokens, outputs go straight from the registers to memory.
inline constexpr int kMaxUnstagedTokens = 16;

// Shared memory of one CTA:
//
//   | stage 0 | stage 1 | ... | each warpgroup's staged outputs | each one's token scales |
//
// A stage goes by the address of its tokens, so that the other offsets are constants:
//
//   | weight tiles | scales of the tokens' groups | header | tokens, plane by plane |
//                                                -64       0
struct StageLayout {
  // Distances below a stage's address.
  static constexpr unsigned kWork = 64;
  static constexpr unsigned kFull = 48;
  static constexpr unsigned kEmpty = 40;
  static constexpr unsigned kAnnounced = 32;
  static constexpr unsigned kBlockOffset = 24;
  static constexpr unsigned kKey = 16;  // Holds the address of kEmpty: see Ring::load_key.
  static constexpr int kSwizzleAlignment = 1024;

  static constexpr unsigned group_scales_offset(const KernelShape& shape, Codec codec) {
    return kWork + (codec == Codec::Fp8Block ? 4 * shape.max_tokens : 0);
  }

  static StageLayout of(const KernelShape& shape, const MatrixLayout& matrix, int tile_tokens,
                        int ctas_per_sm) {
    StageLayout layout;
    layout.tokens_offset = static_cast<int>(round_up(
        (shape.row_tiles() * matrix.tile_bytes) + group_scales_offset(shape, codec_of(matrix)),
        kSwizzleAlignment));
    layout.plane_bytes = tile_tokens * kPlaneRowBytes;
    layout.stage_bytes =
        layout.tokens_offset + (planes_per_tile(operand_of(codec_of(matrix))) * layout.plane_bytes);
    const int staged_tokens = tile_tokens > kMaxUnstagedTokens ? tile_tokens : 0;
    layout.staging_bytes = staged_tokens * 2 * matrix.outputs_per_tile();
    layout.scales_bytes = staged_tokens * 4;
    const int rest = shape.warpgroups * (layout.staging_bytes + layout.scales_bytes);
    // In a deeper ring, the first tokens would only queue behind more weights.
    constexpr int kMaxStages = 12;
    layout.stages =
        std::min(kMaxStages, (shared_bytes_per_cta(ctas_per_sm) - rest) / layout.stage_bytes);
    layout.ring_bytes = layout.stages * layout.stage_bytes;
    layout.total_bytes = layout.ring_bytes + rest;
    return layout;
  }

  int tokens_offset = 0;  // From the weights.
  int plane_bytes = 0;
  int stage_bytes = 0;
  int stages = 0;
  int ring_bytes = 0;
  int staging_bytes = 0;  // Of one warpgroup.
  int scales_bytes = 0;   // Likewise.
  int total_bytes = 0;
};

}  // namespace moeq::cuda::sm90
