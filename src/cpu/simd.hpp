// What the fast kernels share, for vectors of any width. The file of an instruction set includes
// simd_prelude.hpp, switches the compiler's target, and then includes the kernels.
//
// A lane is a row of weights, and an input's values are broadcast. So no float sum crosses lanes,
// and neither the width nor the number of inputs changes a result. Tiles are laid out for the GPU,
// so a part of one is first transposed and decoded into the L1 cache. That costs as much as
// multiplying it with two or three inputs, and less than its trip from memory.
//
// `Isa` has the vector types Ints and Floats of kLanes lanes, Shorts and Bytes of the same size,
// the number kRegisters, and:
//
//   gather(address)         16 bytes from there, and from every fourth pair after it
//   load_shorts(address)    16 bits for each lane of Ints, in its low half
//   has_zero(bytes)
//   even_bytes_times_16(bytes)  as signed numbers, in Shorts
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

template <int kCount, class Value>
std::array<Value, kCount> array_of(const Value& value) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array<Value, kCount>{(static_cast<void>(kIndex), value)...};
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

// A 256th of the FP8 number in each lane's high byte. With a zero between its sign and its
// exponent, it is the fp16 of that.
template <class Isa>
std::array<typename Isa::Floats, 2> widen_fp8(typename Isa::Shorts bytes) {
  return Isa::widen((bytes >> 1) & static_cast<std::int16_t>(0xBF80));
}

// Asks for the weights ahead a few lines at a time, and in the order of their addresses, although
// a tile is not used in that order. They go first to the L2 cache, which can wait for more lines
// at once, and from there to the L1.
class Prefetcher {
 public:
  Prefetcher(const std::byte* tile, int tile_bytes) : next_(tile + tile_bytes) {}

  void advance(int lines) {
    constexpr int kFarBytes = 8192;
    for (int line = 0; line < lines; ++line, next_ += 64) {
      __builtin_prefetch(next_ + kFarBytes, 0, 2);
      __builtin_prefetch(next_, 0, 3);
    }
  }

 private:
  const std::byte* next_;
};

// A tile's scales and zero points, row by row. Integer weights without zero points get zeros. With
// kHasAll, the number of groups is known.
template <class Isa, int kMaxGroups, bool kHasAll = kMaxGroups == 1>
struct TileScales {
  using Ints = typename Isa::Ints;
  using Shorts = typename Isa::Shorts;
  using Floats = typename Isa::Floats;

  explicit TileScales(const MatrixLayout& matrix) {  // NOLINT(*-member-init): read() does the rest.
    if (!traits_of(matrix.scheme.weights).is_integer) return;
    std::fill_n(zero_points.begin(), groups_of(matrix), StripSums{});
  }

  void read(const MatrixLayout& matrix, const std::byte* tile) {
    const std::byte* stored = tile + matrix.scales_offset;
    const auto for_each_group = [&](const auto& work) {
      for (int group = 0; group < groups_of(matrix); ++group) work(group, scale_index(0, group));
    };
    if (matrix.scheme.has_two_levels()) return read_multipliers(stored);
    if (matrix.stored_scale_type == DType::BFloat16) {
      for_each_group([&](int group, int first) {
        for (int pair = 0; pair < kTilePairs; pair += Isa::kLanes) {
          const auto both = load<Ints>(stored + (2 * first) + (4 * pair));
          store(&scales[group][pair], both << 16);
          store(&scales[group][pair + kTilePairs], both & ~0xFFFF);
        }
      });
    } else if (matrix.stored_scale_type == DType::Float16) {
      for_each_group([&](int group, int first) { read_fp16(stored + (2 * first), scales[group]); });
    } else if (kMaxGroups == 1 || matrix.stored_scale_type == DType::Float32) {
      for_each_group([&](int group, int first) {
        separate(at_byte<float>(stored, 0) + first, scales[group]);
      });
    } else if (matrix.scheme.has_tensor_scale()) {
      const auto factors = load<std::array<double, 2>>(tile + matrix.tensor_scales_offset);
      const std::array of_half = {256 * static_cast<float>(factors[0]),
                                  256 * static_cast<float>(factors[1])};
      for_each_group(
          [&](int group, int first) { read_fp8(stored + first, of_half, scales[group]); });
    } else {
      for_each_group([&](int group, int first) { read_exponents(stored + first, scales[group]); });
    }
    if (!matrix.scheme.zero_points) return;
    for_each_group([&](int group, int first) {
      separate(at_byte<std::int8_t>(tile, matrix.zero_points_offset) + first, zero_points[group]);
    });
  }

  // A kernel that takes a tile as one group has put them into the weights. The rows' scales are
  // left to its caller, so that all kernels give the same bits.
  void read_multipliers(const std::byte* words) {
    if constexpr (kMaxGroups == 1) {
      scales[0].fill(1);
    } else if constexpr (kMaxGroups >= kTwoLevelGroups) {
      for (int pair = 0; pair < kTilePairs; pair += Isa::kLanes) {
        const auto word = load<Ints>(words + (4 * pair));
        unrolled<2 * kTwoLevelGroups>([&](auto i) {
          const Ints nibble = (word >> (4 * i)) & 15;
          store(&scales[i % kTwoLevelGroups][pair + (i / kTwoLevelGroups * kTilePairs)],
                __builtin_convertvector(nibble < 8 ? nibble - 15 : nibble, Floats));
        });
      }
    }
  }

  static void read_fp16(const std::byte* bytes, StripSums& rows) {
    std::array<float, kTileRows> pairs;  // NOLINT(*-member-init)
    for (int first = 0; first < kTileRows; first += 2 * Isa::kLanes) {
      const auto values = Isa::widen(load<Shorts>(bytes + (2 * first)));
      unrolled<2>([&](auto i) { store(&pairs[first + (i * Isa::kLanes)], values[i]); });
    }
    separate(pairs.data(), rows);
  }

  static void read_fp8(const std::byte* bytes, std::array<float, 2> factors, StripSums& rows) {
    for (int pair = 0; pair < kTilePairs; pair += 2 * Isa::kLanes) {
      const auto both = load<Shorts>(bytes + (2 * pair));
      unrolled<2>([&](auto half) {
        const auto values = widen_fp8<Isa>(half == 0 ? both << 8 : both);
        unrolled<2>([&](auto i) {
          store(&rows[(half * kTilePairs) + pair + (i * Isa::kLanes)], values[i] * factors[half]);
        });
      });
    }
  }

  // As byte_scale_to_float.
  static void read_exponents(const std::byte* bytes, StripSums& rows) {
    for (int pair = 0; pair < kTilePairs; pair += Isa::kLanes) {
      const Ints both = Isa::load_shorts(bytes + (2 * pair));
      unrolled<2>([&](auto half) {
        const Ints bits = (both << (half == 0 ? 23 : 15)) & 0x7F800000;
        store(&rows[(half * kTilePairs) + pair], larger(bits, broadcast<Ints>(0x00400000)));
      });
    }
  }

  // Raises each row to its typical scale. That is the mean of the groups' magnitudes, but at least
  // three quarters of the largest, since an input may have all its error in that group.
  //
  // Here that hides behind the wait for memory. Reading the scales again afterwards would not.
  void raise(const MatrixLayout& matrix, StripSums* largest) const {
    if (largest == nullptr) return;
    const int groups = groups_of(matrix);
    unrolled<kTileRows / Isa::kLanes>([&](auto i) {
      const auto magnitudes = [&](int group) {
        return load<Ints>(&scales[group][i * Isa::kLanes]) & 0x7FFFFFFF;
      };
      Ints typical = magnitudes(0);
      if (groups > 1) {
        auto sum = Floats(typical);
        for (int group = 1; group < groups; ++group) {
          typical = larger(typical, magnitudes(group));
          sum += Floats(magnitudes(group));
        }
        typical =
            larger(Ints(Floats(typical) * 0.75F), Ints(sum * (1 / static_cast<float>(groups))));
      }
      float* rows = &(*largest)[i * Isa::kLanes];
      store(rows, larger(typical, load<Ints>(rows)));
    });
  }

  static Ints larger(Ints a, Ints b) { return a > b ? a : b; }

  static int groups_of(const MatrixLayout& matrix) {
    return kHasAll ? kMaxGroups : matrix.groups_per_tile;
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
// as many bytes as it has codes.
template <class Scales, class Work>
void for_each_tile(const Strip& strip, Scales& scales, const Work& work) {
  const MatrixLayout& matrix = strip.matrix;
  for (int64_t column_tile = 0; column_tile < matrix.column_tiles; ++column_tile) {
    const std::byte* tile = strip.tile(column_tile);
    Prefetcher prefetcher(tile, matrix.tile_bytes);
    scales.read(matrix, tile);
    scales.raise(matrix, strip.largest_scales);
    work(tile, column_tile, prefetcher);
    prefetcher.advance((matrix.tile_bytes - matrix.scales_offset) / 64);
  }
}

}  // namespace
}  // namespace moeq::cpu
