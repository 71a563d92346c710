// A strip is the 64 rows of a matrix that one row of tiles holds. Multiplying it with a few inputs
// is all that differs between instruction sets.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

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
  // If set, the integer kernels raise it to the magnitude of each of its rows' scales.
  StripSums* largest_scales = nullptr;
};

// With one input, so many strips that lie far apart are read side by side. A core's prefetchers
// keep more lines on their way for several streams of addresses than for one.
inline constexpr int kStreams = 3;

// An input of the integer kernels is one of these for each tile.
template <class Code>
struct IntegerInput {
  std::array<Code, kTileColumns> codes;
  float sum;  // Of the codes.
  float scale;
};

// For each nibble, its code plus 8.
constexpr std::array<std::uint8_t, 16> unsigned_codes(NibbleEncoding encoding) {
  std::array<std::uint8_t, 16> codes{};
  for (int i = 0; i < 16; ++i) codes[i] = static_cast<std::uint8_t>(decode_nibble(i, encoding) + 8);
  return codes;
}

inline const std::array<std::uint8_t, 16>& unsigned_codes_of(const MatrixLayout& matrix) {
  static constexpr std::array kPlusEight = unsigned_codes(NibbleEncoding::PlusEight);
  static constexpr std::array kZigzag = unsigned_codes(NibbleEncoding::Zigzag);
  return matrix.nibbles == NibbleEncoding::Zigzag ? kZigzag : kPlusEight;
}

// Floats in the order of the checkpoint. Unpacks to the plain form, and sums in double.
void multiply_reference(const Strip& strip);

// Floats in the order of the packed columns, padded to whole tiles.
void multiply_floats_portable(const Strip& strip);
void multiply_floats_avx2(const Strip& strip);
void multiply_floats_avx512(const Strip& strip);

// IntegerInput<int8_t>, but int16_t for the int8 weights of AVX2.
void multiply_int4_avx2(const Strip& strip);
void multiply_int8_avx2(const Strip& strip);
void multiply_int4_avx512(const Strip& strip);
void multiply_int8_avx512(const Strip& strip);

// The same sums, for one or kStreams strips of a matrix that share their only input.
void stream_int4_avx2(std::span<const Strip> strips);
void stream_int8_avx2(std::span<const Strip> strips);

}  // namespace moeq::cpu
