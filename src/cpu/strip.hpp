// A strip is the 64 rows of a matrix that one row of tiles holds. Multiplying it with a few inputs
// is all that differs between instruction sets.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/buffer.hpp"
#include "core/float_formats.hpp"
#include "layout/layout.hpp"

namespace moeq::cpu {

// Their sums, and what they need of a tile, stay in the L1 cache.
inline constexpr int kMaxStripInputs = 48;

struct alignas(64) StripSums : std::array<float, kTileRows> {};

struct Strip {
  [[nodiscard]] const std::byte* tile(int64_t column_tile) const {
    return block + matrix.tile_offset(row_tile, column_tile);
  }

  const MatrixLayout& matrix;
  const std::byte* block;
  int64_t row_tile;
  std::span<const std::byte* const> inputs;
  StripSums* sums;  // One for each input, to which the products are added.
  // If set, the integer kernels raise it to each tile's typical scales.
  StripSums* largest_scales = nullptr;
  const std::byte* interleaved = nullptr;  // The inputs once more, for AMX.
};

// With one input, so many strips that lie far apart are read side by side. A core's prefetchers
// keep more lines on their way for several streams of addresses than for one.
inline constexpr int kStreams = 3;

inline constexpr int kMaxGroupsPerTile = 8;
inline constexpr int kTwoLevelGroups = kTileColumns / kTwoLevelGroup;

// AVX-512 and AMX multiply the weights by the lower of two levels, which leaves one group.
constexpr int groups_once_multiplied(const MatrixLayout& matrix) {
  return matrix.scheme.has_two_levels() ? 1 : matrix.groups_per_tile;
}

// An input of the integer kernels is one of these for each tile.
template <class Code, int kSums>
struct IntegerInput {
  void add_up(int groups) {
    if constexpr (kSums == 1) groups = 1;
    const int length = kTileColumns / groups;
    for (int group = 0; group < groups; ++group) {
      int sum = 0;
      for (int i = 0; i < length; ++i) sum += codes[(group * length) + i];
      sums[group] = static_cast<float>(sum);
    }
  }

  std::array<Code, kTileColumns> codes;
  std::array<float, kSums> sums;  // Of the codes, in each group of the weights.
  float scale;
};

template <class Code, int kGroups>
using InputForGroups = IntegerInput<Code, kGroups == 1 ? 1 : kMaxGroupsPerTile>;

// Which of those a kernel takes.
struct InputType {
  // Returns use(an IntegerInput*, for its type).
  template <class Use>
  decltype(auto) visit(const Use& use) const {
    if (groups > 1) return use(static_cast<IntegerInput<std::int8_t, kMaxGroupsPerTile>*>(nullptr));
    if (has_wide_codes) return use(static_cast<IntegerInput<std::int16_t, 1>*>(nullptr));
    return use(static_cast<IntegerInput<std::int8_t, 1>*>(nullptr));
  }

  int groups = 1;
  bool has_wide_codes = false;
};

// How the integer kernels take 4-bit weights: a weight is (unsigned code - offset) * unit.
struct UnsignedCodes {
  std::array<std::uint8_t, 16> of_nibble{};
  float offset = 0;
  float unit = 0;
};

constexpr UnsignedCodes unsigned_codes(NibbleEncoding encoding) {
  const bool is_fp4 = encoding == NibbleEncoding::Plain;
  UnsignedCodes codes{.offset = is_fp4 ? 12.0F : 8.0F, .unit = is_fp4 ? 0.5F : 1.0F};
  for (std::uint8_t i = 0; i < 16; ++i) {
    const float weight = is_fp4 ? fp4_to_float(i) : static_cast<float>(decode_nibble(i, encoding));
    codes.of_nibble[i] = static_cast<std::uint8_t>((weight / codes.unit) + codes.offset);
  }
  return codes;
}

inline const UnsignedCodes& unsigned_codes_of(const MatrixLayout& matrix) {
  static constexpr std::array kOfEncoding = {unsigned_codes(NibbleEncoding::PlusEight),
                                             unsigned_codes(NibbleEncoding::Zigzag),
                                             unsigned_codes(NibbleEncoding::Plain)};
  return kOfEncoding.at(static_cast<std::size_t>(matrix.nibbles));
}

// For each row of a tile, one scale that stands for those of its groups where an error is
// estimated. Only the integer kernels need that, and every processor that has one has AVX2.
StripSums typical_scales_avx2(const MatrixLayout& matrix, const std::byte* tile);

// Floats in the order of the checkpoint. Unpacks to the plain form, and sums in double.
void multiply_reference(const Strip& strip);

// Floats in the order of the packed columns, padded to whole tiles.
void multiply_floats_portable(const Strip& strip);
void multiply_floats_avx2(const Strip& strip);
void multiply_floats_avx512(const Strip& strip);

// IntegerInput of int8_t, but of int16_t for the int8 weights of AVX2.
void multiply_nibbles_avx2(const Strip& strip);
void multiply_int8_avx2(const Strip& strip);
void multiply_nibbles_avx512(const Strip& strip);
void multiply_int8_avx512(const Strip& strip);

// The same sums from the inputs side by side, which serve every strip of the matrix. A product of
// AMX's takes no less time for a shorter group.
inline constexpr int kMaxAmxGroups = 4;
Buffer interleave_for_amx(const MatrixLayout& matrix, std::span<const std::byte* const> inputs);
void multiply_amx(const Strip& strip);

// The same sums, for one or kStreams strips of a matrix that share their only input. With one
// scale for each row of a tile.
void stream_int4_avx2(std::span<const Strip> strips);
void stream_int8_avx2(std::span<const Strip> strips);

}  // namespace moeq::cpu
