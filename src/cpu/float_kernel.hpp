// Any weights as floats, times floats. A row's products are added in the order of their addresses.
#pragma once

#include "cpu/simd.hpp"

namespace moeq::cpu {
namespace {

// The first of every four columns.
template <int kColumns>
consteval std::array<std::uint8_t, kColumns / 4> quads_by_address(int bits) {
  std::array<std::uint8_t, kColumns / 4> quads{};
  for (int i = 0; i < kColumns / 4; ++i) quads[i] = static_cast<std::uint8_t>(4 * i);
  std::ranges::sort(quads, {}, [=](int column) { return code_offset(bits, 0, column); });
  return quads;
}

// With kScalesSums, a slab's products are summed before they meet their scale, which they share.
template <class Isa, WeightType kType, bool kScalesSums = false>
class FloatKernel {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Shorts = typename Isa::Shorts;
  using Bytes = typename Isa::Bytes;

  static constexpr int kBits = traits_of(kType).bits;
  static constexpr int kRun = 16;  // Of columns, and the smallest group.
  static constexpr int kSlabColumns = 256 / kBits;
  static constexpr int kSlabRuns = kSlabColumns / kRun;
  static constexpr int kColumnsAtOnce = std::max(kSlabColumns, 32);
  static constexpr int kInputsToStream = 2;
  static constexpr int kVectors = kTileRows / Isa::kLanes;

 public:
  explicit FloatKernel(const Strip& strip)  // NOLINT(*-member-init)
      : strip_(strip), scales_(strip.matrix) {}

  void run() {
    const int count = std::ssize(strip_.inputs);
    if (count <= kInputsToStream) {
      in_runs<kInputsToStream>(0, count, [&]<int kCount>(int) { stream<kCount>(); });
      return;
    }
    for_each_slab([&](const std::byte* slab, int64_t column, Prefetcher& prefetcher) {
      keep_decoded(slab, column, prefetcher);
      const int64_t end = column + kSlabColumns;
      if (end % kColumnsAtOnce != 0) return;
      in_runs<6>(0, count, [&]<int kCount>(int first) {
        multiply_decoded<kCount>(first, end - kColumnsAtOnce);
      });
    });
  }

 private:
  using Quad = std::array<Floats, 4>;  // Neighbouring columns.

  template <class Work>
  void for_each_slab(const Work& work) {
    const auto in_slabs = [&](const std::byte* tile, int64_t column_tile, Prefetcher& prefetcher) {
#pragma GCC unroll 1
      for (int slab = 0; slab < kBits / 2; ++slab) {
        work(tile + (slab * kSlabBytes), (column_tile * kTileColumns) + (slab * kSlabColumns),
             prefetcher);
      }
    };
    for_each_tile(strip_, scales_, in_slabs);
  }

  static Floats to_floats(Ints codes) { return __builtin_convertvector(codes, Floats); }

  // The low 16 bits of every lane, and then the high ones.
  static Shorts separate_halves(Ints word) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return __builtin_shufflevector(Shorts(word), Shorts(word), (2 * kLane)...,
                                     ((2 * kLane) + 1)...);
    }(std::make_integer_sequence<int, Isa::kLanes>());
  }

  // The four codes in the bytes of each lane.
  static Quad split_bytes(Ints word) {
    if constexpr (kType == WeightType::Fp8 || kType == WeightType::Fp4) {
      const Shorts bytes = separate_halves(word);
      const auto even = widen_fp8<Isa>(bytes << 8);
      const auto odd = widen_fp8<Isa>(bytes);
      return {even[0], odd[0], even[1], odd[1]};
    } else {
      return {to_floats(word << 24 >> 24), to_floats(word << 16 >> 24), to_floats(word << 8 >> 24),
              to_floats(word >> 24)};
    }
  }

  // Whether no FP8 code has an exponent of zero. Of trained weights, one in thousands has.
  static bool are_normal(const std::array<Ints, 4>& words) {
    constexpr int kExponents = 0x78787878;
    auto least = Bytes(words[0] & kExponents);
    unrolled<3>([&](auto i) {
      const auto next = Bytes(words[i + 1] & kExponents);
      least = next < least ? next : least;
    });
    return !Isa::has_zero(least);
  }

  // As split_bytes, for those. It needs no instruction that crosses lanes:
  //
  //   s eeee mmm   becomes the bf16   s 0111 eeee mmm 0000
  static Quad split_normal_fp8(Ints word) {
    return split_halves(to_bf16(Isa::even_bytes_times_16(Bytes(word))), to_bf16(Shorts(word) >> 4));
  }

  static Ints to_bf16(Shorts fp8_times_16) {
    return Ints((fp8_times_16 & static_cast<std::int16_t>(0x87F0)) | 0x3800);
  }

  // From the low nibble of each byte.
  [[nodiscard]] Quad split_nibbles(Ints word) const {
    constexpr int kOnes = 0x01010101;
    if constexpr (kType == WeightType::Fp4) {  // By way of FP8, as in fp4_to_float.
      return split_bytes(((word & (7 * kOnes)) << 2) | ((word & (8 * kOnes)) << 4));
    }
    // Both ways end in two's complement, in the high nibble.
    const Ints signs = word & kOnes;
    return split_bytes(strip_.matrix.nibbles == NibbleEncoding::Zigzag
                           ? ((word << 3) & (0x70 * kOnes)) ^ ((signs * 15) << 4)
                           : ((word ^ (8 * kOnes)) & (15 * kOnes)) << 4);
  }

  // From the words with columns 0 and 2, and with 1 and 3.
  static Quad split_halves(Ints even, Ints odd) {
    if constexpr (kType == WeightType::Float16) {
      const auto evens = Isa::widen(separate_halves(even));
      const auto odds = Isa::widen(separate_halves(odd));
      return {evens[0], odds[0], evens[1], odds[1]};
    } else {
      return {Floats(even << 16), Floats(odd << 16), Floats(even & ~0xFFFF), Floats(odd & ~0xFFFF)};
    }
  }

  [[nodiscard]] static Floats first_sum(const float* total) {
    return kScalesSums ? Floats{} : load<Floats>(total);
  }

  void keep_sum(StripSums& totals, int row, Floats sum) const {
    if constexpr (kScalesSums) {
      const Floats scale = load<Floats>(&scales_.scales[0][row]) * 256;
      sum = Isa::multiply_add(sum, scale, load<Floats>(&totals[row]));
    }
    store(&totals[row], sum);
  }

  [[nodiscard]] Quad scaled(Quad codes, int64_t group, int row) const {
    if constexpr (kScalesSums) return codes;
    const auto scale = load<Floats>(&scales_.scales[group][row]);
    const float* zero_points = &scales_.zero_points[group][row];
    unrolled<4>([&](auto i) {
      if constexpr (kType == WeightType::Fp8) {
        codes[i] *= scale * 256;
      } else if constexpr (kType == WeightType::Fp4) {
        codes[i] *= scale * (256.0F * 64);
      } else if constexpr (kBits == 8) {
        codes[i] = (codes[i] - load<Floats>(zero_points)) * scale;
      } else {
        codes[i] =
            Isa::multiply_add(codes[i], broadcast<Floats>(1.0F / 16), -load<Floats>(zero_points)) *
            scale;
      }
    });
    return codes;
  }

  // Calls use(column in the slab, half, weights) for what a thread has of some pairs of the slab
  // that starts at `first`.
  template <class Use>
  void decode(const std::byte* slab, int64_t first, int pair, int64_t thread,
              Prefetcher& prefetcher, const Use& use) const {
    const std::uint64_t groups = strip_.matrix.groups_per_tile;
    prefetcher.advance(Isa::kLanes / 4);
    const auto words = words_of<Isa>(slab, pair, thread);
    const auto use_all = [&](auto is_normal_fp8) {
      unrolled<kSlabRuns>([&](auto run) {
        const auto group = ((first % kTileColumns) + (kRun * run)) * groups / kTileColumns;
        const auto quad = [&](int half) {
          const int row = pair + (half * kTilePairs);
          if constexpr (kBits == 4) {
            return scaled(split_nibbles(words[run] >> (4 * half)), group, row);
          } else if constexpr (is_normal_fp8) {
            return scaled(split_normal_fp8(words[(2 * run) + half]), group, row);
          } else if constexpr (kBits == 8) {
            return scaled(split_bytes(words[(2 * run) + half]), group, row);
          } else {
            return split_halves(words[half], words[half + 2]);
          }
        };
        const std::array<Quad, 2> quads = {quad(0), quad(1)};
        // In turn, so that one sum's additions do not stand in line.
        unrolled<8>([&](auto i) {
          use((kRun * run) + (4 * thread) + (i / 2), i % 2, quads[i % 2][i / 2]);
        });
      });
    };
    if constexpr (kType == WeightType::Fp8) {
      if (are_normal(words)) [[likely]]
        return use_all(std::true_type());
    }
    use_all(std::false_type());
  }

  template <int kCount>
  [[nodiscard]] std::array<const float*, kCount> inputs_at(int first, int64_t column) const {
    std::array<const float*, kCount> inputs{};
    unrolled<kCount>(
        [&](auto i) { inputs[i] = at_byte<float>(strip_.inputs[first + i], 0) + column; });
    return inputs;
  }

  // With few inputs the weights stay in registers.
  template <int kCount>
  [[gnu::noinline, gnu::flatten]] void stream() {
    // Four sums, since each waits for its last addition: [vector of pairs or input][half].
    constexpr int kWidth = 2 / kCount;
    for_each_slab([&](const std::byte* slab, int64_t first, Prefetcher& prefetcher) {
      const auto inputs = inputs_at<kCount>(0, first);
#pragma GCC unroll 1
      for (int pair = 0; pair < kTilePairs; pair += kWidth * Isa::kLanes) {
        const auto totals = [&](int i) -> StripSums& { return strip_.sums[i / 2 % kCount]; };
        const auto row = [&](int i) {
          return pair + (i / 2 / kCount * Isa::kLanes) + (i % 2 * kTilePairs);
        };
        Floats sums[4];
        unrolled<4>([&](auto i) { sums[i] = first_sum(&totals(i)[row(i)]); });
#pragma GCC unroll 1
        for (int64_t thread = 0; thread < 4; ++thread) {
          unrolled<kWidth>([&](auto vector) {
            const auto add = [&](int64_t column, int half, const Floats& weights) {
              unrolled<kCount>([&](auto i) {
                Floats& sum = sums[((vector + i) * 2) + half];
                sum = Isa::multiply_add(weights, broadcast<Floats>(inputs[i][column]), sum);
              });
            };
            decode(slab, first, pair + (vector * Isa::kLanes), thread, prefetcher, add);
          });
        }
        unrolled<4>([&](auto i) { keep_sum(totals(i), row(i), sums[i]); });
      }
    });
  }

  [[gnu::noinline, gnu::flatten]] void keep_decoded(const std::byte* slab, int64_t first,
                                                    Prefetcher& prefetcher) {
    auto* columns = &weights_[first % kColumnsAtOnce];
#pragma GCC unroll 1
    for (int vector = 0; vector < kVectors / 2; ++vector) {
      const auto keep = [&](int64_t column, int half, const Floats& weights) {
        columns[column][vector + (half * kVectors / 2)] = weights;
      };
#pragma GCC unroll 1
      for (int64_t thread = 0; thread < 4; ++thread) {
        decode(slab, first, vector * Isa::kLanes, thread, prefetcher, keep);
      }
    }
  }

  template <int kCount>
  [[gnu::noinline, gnu::flatten]] void multiply_decoded(int first, int64_t first_column) const {
    // As many sums as the registers hold, since each waits for its last addition.
    constexpr int kWidth =
        std::min<int>(kVectors, std::bit_floor(unsigned{Isa::kRegisters * 3 / 4 / kCount}));
    const auto inputs = inputs_at<kCount>(first, first_column);
    StripSums* totals = strip_.sums + first;
#pragma GCC unroll 1
    for (int vector = 0; vector < kVectors; vector += kWidth) {
      const auto row = [&](int i) { return (vector + (i % kWidth)) * Isa::kLanes; };
      Floats sums[kCount * kWidth];
      unrolled<kCount * kWidth>([&](auto i) { sums[i] = first_sum(&totals[i / kWidth][row(i)]); });
#pragma GCC unroll 1
      for (const int64_t quad : kQuadsByAddress) {
#pragma GCC unroll 4
        for (int64_t column = quad; column < quad + 4; ++column) {
          unrolled<kCount * kWidth>([&](auto i) {
            sums[i] = Isa::multiply_add(weights_[column][vector + (i % kWidth)],
                                        broadcast<Floats>(inputs[i / kWidth][column]), sums[i]);
          });
        }
      }
      unrolled<kCount * kWidth>([&](auto i) { keep_sum(totals[i / kWidth], row(i), sums[i]); });
    }
  }

  static constexpr auto kQuadsByAddress = quads_by_address<kColumnsAtOnce>(kBits);

  const Strip& strip_;
  TileScales<Isa, kMaxGroupsPerTile> scales_;
  Floats weights_[kColumnsAtOnce][kVectors];
};

template <class Isa>
void multiply_floats(const Strip& strip) {
  switch (strip.matrix.scheme.weights) {
    case WeightType::Int4: return FloatKernel<Isa, WeightType::Int4>(strip).run();
    case WeightType::Int8: return FloatKernel<Isa, WeightType::Int8>(strip).run();
    case WeightType::Fp4: return FloatKernel<Isa, WeightType::Fp4>(strip).run();
    case WeightType::Fp8:
      if (strip.matrix.groups_per_tile == 1)
        return FloatKernel<Isa, WeightType::Fp8, true>(strip).run();
      return FloatKernel<Isa, WeightType::Fp8>(strip).run();
    case WeightType::Float16: return FloatKernel<Isa, WeightType::Float16>(strip).run();
    case WeightType::BFloat16: return FloatKernel<Isa, WeightType::BFloat16>(strip).run();
    case WeightType::Float32: break;  // No layout has these.
  }
}

}  // namespace
}  // namespace moeq::cpu
