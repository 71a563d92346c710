// What the fast kernels share, for vectors of any width. The file of an instruction set includes
// simd_prelude.hpp, switches the compiler's target, and then includes the kernels.
//
// A lane is a row of weights, and an input's values are broadcast. So no float sum crosses lanes,
// and neither the width nor the number of inputs changes a result. Tiles are laid out for the GPU,
// so a part of one is first transposed and decoded into the L1 cache. That costs as much as
// multiplying it with two or three inputs, and less than its trip from memory.
//
// `Isa` has the vector types Ints and Floats of kLanes lanes, Shorts of twice as many, the number
// kRegisters, and:
//
//   gather(address)         16 bytes from there, and from every fourth pair after it
//   multiply_add(a, b, c)
//   widen(shorts)           finite fp16 numbers as two vectors of floats
#pragma once

#include "cpu/simd_prelude.hpp"

namespace moeq::cpu {
namespace {  // Each file builds these for its own instruction set.

template <class Vector>
Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof(vector));
  return vector;
}

template <class Vector>
void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof(vector));
}

template <class Vector, class Lane>
Vector broadcast(Lane value) {
  return value - Vector{};
}

// Calls work(i) for each i below kCount. With constant indices, arrays become registers.
template <int kCount, class Work>
void unrolled(const Work& work) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (work(std::integral_constant<int, kIndex>()), ...);
  }(std::make_integer_sequence<int, kCount>());
}

// Calls work.template operator()<count>(first) for runs of at most kMost that cover [first, end).
template <int kMost, class Work>
void in_runs(int first, int end, const Work& work) {
  for (; first + kMost <= end; first += kMost) work.template operator()<kMost>(first);
  if constexpr (kMost > 1) in_runs<kMost - 1>(first, end, work);
}

// Within every four lanes: one half of a and of b, alternating in units of kUnit lanes.
template <int kUnit, int kHalf, class Ints, int... kLane>
Ints interleave(Ints a, Ints b, std::integer_sequence<int, kLane...> /*lanes*/) {
  constexpr int kLanes = sizeof...(kLane);
  return __builtin_shufflevector(a, b,
                                 ((kLane / 4 * 4) + (2 * kHalf) + (kLane / kUnit % 2 * kLanes) +
                                  (kUnit == 1 ? kLane % 4 / 2 : kLane % 2))...);
}

// The four 32-bit words that a thread of the GPU would take from a slab, with a pair in each lane.
template <class Isa>
[[gnu::always_inline]] inline std::array<typename Isa::Ints, 4> words_of(const std::byte* slab,
                                                                         int first_pair,
                                                                         int thread) {
  constexpr auto kAll = std::make_integer_sequence<int, Isa::kLanes>();
  const std::byte* first = slab + (first_pair * kPairBytes) + (16 * thread);
  const auto a = Isa::gather(first);
  const auto b = Isa::gather(first + kPairBytes);
  const auto c = Isa::gather(first + (2 * kPairBytes));
  const auto d = Isa::gather(first + (3 * kPairBytes));
  const auto ab_low = interleave<1, 0>(a, b, kAll);
  const auto ab_high = interleave<1, 1>(a, b, kAll);
  const auto cd_low = interleave<1, 0>(c, d, kAll);
  const auto cd_high = interleave<1, 1>(c, d, kAll);
  return {interleave<2, 0>(ab_low, cd_low, kAll), interleave<2, 1>(ab_low, cd_low, kAll),
          interleave<2, 0>(ab_high, cd_high, kAll), interleave<2, 1>(ab_high, cd_high, kAll)};
}

// Asks for the weights ahead a few lines at a time, and in the order of their addresses, although
// a tile is not used in that order. They go first to the L2 cache, which can wait for more lines
// at once, and from there to the L1.
class Prefetcher {
 public:
  Prefetcher(const std::byte* tile, int tile_bytes) : next_(tile + tile_bytes) {}

  template <int kLines>
  void advance() {
    constexpr int kFarBytes = 8192;
    for (int line = 0; line < kLines; ++line, next_ += 64) {
      __builtin_prefetch(next_ + kFarBytes, 0, 2);
      __builtin_prefetch(next_, 0, 3);
    }
  }

 private:
  const std::byte* next_;
};

// A tile's scales and zero points, row by row. Without zero points they stay zero.
template <class Isa, int kMaxGroups>
struct TileScales {
  explicit TileScales(const MatrixLayout& matrix) {  // NOLINT(*-member-init): read() does the rest.
    std::fill_n(zero_points.begin(), groups_of(matrix), StripSums{});
  }

  void read(const MatrixLayout& matrix, const std::byte* tile) {
    const std::byte* stored = tile + matrix.scales_offset;
    for (int group = 0; group < groups_of(matrix); ++group) {
      const int first = scale_index(0, group);
      if (matrix.stored_scale_type == DType::BFloat16) {
        for (int pair = 0; pair < kTilePairs; pair += Isa::kLanes) {
          const auto both = load<typename Isa::Ints>(stored + (2 * first) + (4 * pair));
          store(&scales[group][pair], both << 16);
          store(&scales[group][pair + kTilePairs], both & ~0xFFFF);
        }
      } else if (kMaxGroups > 1 && matrix.stored_scale_type != DType::Float32) {
        read_bytes(matrix, tile, group);
      } else {
        separate(at_byte<float>(stored, 0) + first, scales[group]);
      }
      if (matrix.scheme.zero_points) {
        separate(at_byte<std::int8_t>(tile, matrix.zero_points_offset) + first, zero_points[group]);
      }
    }
  }

  void read_bytes(const MatrixLayout& matrix, const std::byte* tile, int group) {
    const auto* bytes = at_byte<std::uint8_t>(tile, matrix.scales_offset) + scale_index(0, group);
    StripSums pairs;  // NOLINT(*-member-init)
    if (matrix.scheme.has_tensor_scale()) {
      const auto factors = load<std::array<double, 2>>(tile + matrix.tensor_scales_offset);
      for (int i = 0; i < kTileRows; i += 2) {
        pairs[i] = fp8_to_float(bytes[i]) * static_cast<float>(factors[0]);
        pairs[i + 1] = fp8_to_float(bytes[i + 1]) * static_cast<float>(factors[1]);
      }
    } else {
      for (int i = 0; i < kTileRows; ++i) pairs[i] = byte_scale_to_float(DType::UInt8, bytes[i]);
    }
    separate(pairs.data(), scales[group]);
  }

  // Here that hides behind the wait for memory. Reading the scales again afterwards would not.
  void raise(StripSums* largest) const {
    using Ints = typename Isa::Ints;
    if (largest == nullptr) return;
    unrolled<kTileRows / Isa::kLanes>([&](auto i) {
      float* rows = &(*largest)[i * Isa::kLanes];
      const Ints magnitudes = load<Ints>(&scales[0][i * Isa::kLanes]) & 0x7FFFFFFF;
      const Ints before = load<Ints>(rows);
      store(rows, magnitudes > before ? magnitudes : before);
    });
  }

  static int groups_of(const MatrixLayout& matrix) {
    return kMaxGroups == 1 ? 1 : matrix.groups_per_tile;
  }

  template <class Number>
  static void separate(const Number* __restrict pairs, StripSums& __restrict rows) {
    for (int pair = 0; pair < kTilePairs; ++pair) {
      rows[pair] = static_cast<float>(pairs[2 * pair]);
      rows[pair + kTilePairs] = static_cast<float>(pairs[(2 * pair) + 1]);
    }
  }

  std::array<StripSums, kMaxGroups> scales;
  std::array<StripSums, kMaxGroups> zero_points;
};

// Calls work(tile, column_tile, prefetcher) once each tile's scales are read. The work prefetches
// as many bytes as it has codes, and kOtherLines more stand for the scales.
template <int kOtherLines, class Scales, class Work>
void for_each_tile(const Strip& strip, Scales& scales, const Work& work) {
  const MatrixLayout& matrix = strip.matrix;
  for (int64_t column_tile = 0; column_tile < matrix.column_tiles; ++column_tile) {
    const std::byte* tile = strip.tile(column_tile);
    Prefetcher prefetcher(tile, matrix.tile_bytes);
    scales.read(matrix, tile);
    scales.raise(strip.largest_scales);
    work(tile, column_tile, prefetcher);
    prefetcher.advance<kOtherLines>();
  }
}

}  // namespace
}  // namespace moeq::cpu
