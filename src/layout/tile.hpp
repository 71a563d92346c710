// The tile: 64 outputs by 128 inputs of a matrix, in the order in which the threads of
// a tensor-core instruction hold them.
//
//   | codes: 1024 * bits bytes | scales: groups x 64 | zero points: groups x 64, if any |
//
// wgmma gives each thread two rows. Here they are rows p and p + 32, "pair p", so that a tile of
// 32 gate rows over 32 up rows puts both factors of SwiGLU into one thread. Four threads share a
// pair: thread c has inputs 4c to 4c + 3 of every run of 16. The codes are `bits / 2` slabs of
// 2048 bytes, and the 128 threads read a slab at once, thread 4p + c taking 16 bytes:
//
//   4 bits    | run 0 | run 1 | run 2 | run 3 |    byte b: input 4c + b, row p in the low nibble
//                                                  and row p + 32 in the high one
//   8 bits    | run 0, row p | run 0, row p + 32 | run 1, row p | run 1, row p + 32 |
//   16 bits   | p: 0 2 | p + 32: 0 2 | p: 1 3 | p + 32: 1 3 |    inputs 4c + these, of one run
//
// Within a group, scales and zero points go pair by pair: row p, then row p + 32. An NVFP4 tile
// ends in two doubles: the tensor scales of rows 0 to 31, and of the others.
//
// Two-level scales are a 32-bit word for each pair: four nibbles of row p, then four of row p + 32.
#pragma once

#include <cstdint>

namespace moeq {

inline constexpr int kTileRows = 64;
inline constexpr int kTilePairs = 32;
inline constexpr int kTileColumns = 128;
inline constexpr int kSlabBytes = 2048;
inline constexpr int kPairBytes = kSlabBytes / kTilePairs;

constexpr int tile_code_bytes(int bits) { return kTileRows * kTileColumns * bits / 8; }

// The byte that holds a code, or the first of its two.
constexpr int code_offset(int bits, int row, int column) {
  const int half = row / kTilePairs;
  const int run = column / 16;
  const int b = column % 4;
  const int thread = 16 * ((4 * (row % kTilePairs)) + (column % 16 / 4));
  if (bits == 4) return (run / 4 * kSlabBytes) + thread + (4 * (run % 4)) + b;
  if (bits == 8) return (run / 2 * kSlabBytes) + thread + (8 * (run % 2)) + (4 * half) + b;
  return (run * kSlabBytes) + thread + (8 * (b % 2)) + (4 * half) + (2 * (b / 2));
}

constexpr int scale_index(int row, int group) {
  return (group * kTileRows) + (2 * (row % kTilePairs)) + (row / kTilePairs);
}

// Where the multiplier of a two-level scale lies, in bits from the start of the scales.
constexpr int multiplier_bit(int row, int group) {
  return (16 * scale_index(row, 0)) + (4 * group);
}

// 8 to 15 as themselves, and -15 to -8 as 0 to 7.
constexpr int encode_multiplier(int multiplier) {
  return multiplier < 0 ? multiplier + 15 : multiplier;
}
constexpr int decode_multiplier(int nibble) { return nibble < 8 ? nibble - 15 : nibble; }

inline constexpr int kRowScaleBytes = 2 * kTileRows;  // Of one row of tiles.

enum class NibbleEncoding : std::uint8_t {
  PlusEight,  // -8 to 7 as 0 to 15.
  Zigzag,     // 0, -1, 1, -2, ... -8 as 0 to 15, which is two instructions from FP8.
  Plain,      // FP4's own bits.
};

constexpr int encode_nibble(int code, NibbleEncoding encoding) {
  if (encoding == NibbleEncoding::Plain) return code;
  if (encoding == NibbleEncoding::PlusEight) return code + 8;
  return code < 0 ? (-2 * code) - 1 : 2 * code;
}

constexpr int decode_nibble(int nibble, NibbleEncoding encoding) {
  if (encoding == NibbleEncoding::Plain) return nibble;
  return encoding == NibbleEncoding::PlusEight ? nibble - 8 : (nibble >> 1) ^ -(nibble & 1);
}

}  // namespace moeq
