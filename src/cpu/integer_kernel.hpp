// 4-bit weights, or int8 weights with one scale per tile row, times int8 activations. A group's
// sums are exact.
//
// `Dot` is a way to multiply. It has Isa, kBits, and:
//
//   Code                    the type of an input's codes; a lane multiplies 4 bytes of them a step
//   kInputsToStream         the most for which decoded weights need not be kept
//   kInputsAtOnce           the most whose sums fit into the registers
//   decode(nibbles)         of 4 bits: the weights in the low nibble of each byte
//   decode(word, part)      of 8 bits: those of the four weights that this step multiplies
//   take(multipliers)       if it has that, it is told of kLanes pairs' before their weights, and
//                           its decode() is also given 4 * half + group
//   kOffset, kUnit          a weight is (what decode() gives - kOffset) * kUnit
//   add(sum, weights, x)    one step
//   kColumnsInOneSum        the most whose products cannot overflow it
//   widen(sum)              to its value in 32 bits
#pragma once

#include "cpu/simd.hpp"

namespace moeq::cpu {
namespace {

// A group's sums for kLanes rows from `row` on, less what the offset and the zero points added.
// Exact, for these are integers below 2^24.
template <class Dot, class Scales, class Input, class Isa = typename Dot::Isa>
typename Isa::Floats centred(typename Isa::Ints sums, int row, const Scales& tile,
                             const Input& input, int group) {
  using Floats = typename Isa::Floats;
  auto excess = broadcast<Floats>(-Dot::kOffset);
  if constexpr (Dot::kUnit == 1) excess -= load<Floats>(&tile.zero_points[group][row]);
  return Isa::multiply_add(excess, broadcast<Floats>(input.sums[group]),
                           __builtin_convertvector(sums, Floats));
}

// Adds the sums of a tile that is one group.
template <class Dot, class Input, class Isa = typename Dot::Isa>
void add_to_total(StripSums& totals, int row, typename Isa::Ints sums,
                  const TileScales<Isa, 1>& tile, const Input& input) {
  using Floats = typename Isa::Floats;
  const Floats scale = load<Floats>(&tile.scales[0][row]) * input.scale;
  store(&totals[row], Isa::multiply_add(centred<Dot>(sums, row, tile, input, 0), scale,
                                        load<Floats>(&totals[row])));
}

template <class Dot, int kGroups = 1>
class IntegerKernel {
  using Isa = typename Dot::Isa;
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Input = InputForGroups<typename Dot::Code, kGroups>;

  static constexpr bool kMultiplies = requires(Dot dot) { dot.take(Ints{}); };
  static constexpr int kStepsPerWord = sizeof(typename Dot::Code);
  static constexpr int kSteps = kStepsPerWord * kTileColumns / 4;
  static constexpr int kSlabs = Dot::kBits / 2;
  static constexpr int kGroupColumns = kTileColumns / kGroups;
  // The columns between two calls of make_room().
  static constexpr int kPartColumns = std::min({32, kGroupColumns, Dot::kColumnsInOneSum});
  static constexpr bool kNeedsRoom = Dot::kColumnsInOneSum < kGroupColumns;
  // With groups, one input's sums for all parts of a slab fill half of AVX2's registers.
  static constexpr int kInputsToStream = kGroups == 1 ? Dot::kInputsToStream : Isa::kRegisters / 16;

  // Of some inputs, with both rows of kLanes pairs.
  template <int kCount>
  struct Sums {
    Sums(const Strip& strip, int first, int64_t column_tile) {  // NOLINT(*-member-init)
      unrolled<kCount>([&](auto i) {
        inputs[i] = at_byte<Input>(strip.inputs[first + i], 0) + column_tile;
        narrow[i][0] = narrow[i][1] = wide[i][0] = wide[i][1] = Ints{};
      });
    }

    void add(int step, Ints upper, Ints lower) {
      unrolled<kCount>([&](auto i) {
        const auto x = broadcast<Ints>(load<int>(at_byte(&inputs[i]->codes, int64_t{4} * step)));
        narrow[i][0] = Dot::add(narrow[i][0], upper, x);
        narrow[i][1] = Dot::add(narrow[i][1], lower, x);
      });
    }

    // Moves the narrow sums of `part` into these wide ones.
    void take(Sums& part) {
      if constexpr (kNeedsRoom) {
        unrolled<2 * kCount>([&](auto i) {
          wide[i / 2][i % 2] += Dot::widen(part.narrow[i / 2][i % 2]);
          part.narrow[i / 2][i % 2] = Ints{};
        });
      }
    }

    void make_room() { take(*this); }

    [[nodiscard]] Ints of(int input, int half) const {
      return kNeedsRoom ? wide[input][half] : Dot::widen(narrow[input][half]);
    }

    const Input* inputs[kCount];
    Ints narrow[kCount][2];
    Ints wide[kCount][2];
  };

  // Of a tile's groups, with the weights' scales but not yet the input's.
  template <int kCount>
  struct GroupSums {
    Floats of_input[kCount][2];
  };

 public:
  explicit IntegerKernel(const Strip& strip)  // NOLINT(*-member-init)
      : strip_(strip), dot_(strip.matrix), scales_(strip.matrix) {}

  void run() {
    const int count = std::ssize(strip_.inputs);
    if (count <= kInputsToStream) {
      in_runs<kInputsToStream>(0, count, [&]<int kCount>(int) {
        if constexpr (kGroups == 1) {
          stream<kCount>();
        } else {
          stream_groups<kCount>();
        }
      });
      return;
    }
    for_each_part(
        [&](const std::byte* tile, int64_t column_tile, int pair, Prefetcher& prefetcher) {
          keep_decoded(tile, pair, prefetcher);
          in_runs<Dot::kInputsAtOnce>(0, count, [&]<int kCount>(int first) {
            multiply_decoded<kCount>(first, column_tile, pair);
          });
        });
  }

 private:
  template <class Work>
  void for_each_part(const Work& work) {
    const auto in_parts = [&](const std::byte* tile, int64_t column_tile, Prefetcher& prefetcher) {
      for (int pair = 0; pair < kTilePairs; pair += Isa::kLanes) {
        if constexpr (kMultiplies)
          dot_.take(load<Ints>(tile + strip_.matrix.scales_offset + (4 * pair)));
        work(tile, column_tile, pair, prefetcher);
      }
    };
    for_each_tile(strip_, scales_, in_parts);
  }

  // Calls use(run in the slab, step, upper, lower) for what one thread has of a slab.
  template <class Use>
  void decode(const std::byte* tile, int slab, int thread, int pair, Prefetcher& prefetcher,
              const Use& use) const {
    prefetcher.advance(Isa::kLanes / 4);
    const auto words = words_of<Isa>(tile + (slab * kSlabBytes), pair, thread);
    unrolled<kSteps / kSlabs / 4>([&](auto i) {
      if constexpr (kMultiplies) {
        const int group = (2 * slab) + (i / 2);
        use(i, (16 * slab) + (4 * i) + thread, dot_.decode(words[i], group),
            dot_.decode(words[i] >> 4, kTwoLevelGroups + group));
      } else if constexpr (Dot::kBits == 4) {
        use(i, (16 * slab) + (4 * i) + thread, dot_.decode(words[i]), dot_.decode(words[i] >> 4));
      } else {
        constexpr int kRun = i / kStepsPerWord;
        constexpr int kPart = i % kStepsPerWord;
        use(kRun, (((8 * slab) + (4 * kRun) + thread) * kStepsPerWord) + kPart,
            dot_.decode(words[2 * kRun], kPart), dot_.decode(words[(2 * kRun) + 1], kPart));
      }
    });
  }

  // With few inputs the weights stay in registers, and memory is asked for at an even pace.
  template <int kCount>
  [[gnu::noinline, gnu::flatten]] void stream() {
    for_each_part(
        [&](const std::byte* tile, int64_t column_tile, int pair, Prefetcher& prefetcher) {
          Sums<kCount> sums(strip_, 0, column_tile);
          const auto add = [&](int /*run*/, int step, Ints upper, Ints lower) {
            sums.add(step, upper, lower);
          };
#pragma GCC unroll 1
          for (int slab = 0; slab < kSlabs; ++slab) {
            unrolled<4>([&](auto thread) {
              decode(tile, slab, thread, pair, prefetcher, add);
              if (thread % 2 == 1) sums.make_room();
            });
          }
          add_scaled(sums, 0, pair);
        });
  }

  // A thread has something of each of a slab's groups, so their sums grow side by side.
  template <int kCount>
  [[gnu::noinline, gnu::flatten]] void stream_groups() {
    constexpr int kColumns = std::min(kGroupColumns, Dot::kColumnsInOneSum);
    constexpr int kSlabGroups = kGroups / kSlabs;
    constexpr int kGroupParts = kGroupColumns / kColumns;
    for_each_part(
        [&](const std::byte* tile, int64_t column_tile, int pair, Prefetcher& prefetcher) {
          GroupSums<kCount> groups{};
#pragma GCC unroll 1
          for (int slab = 0; slab < kSlabs; ++slab) {
            auto parts = array_of<kSlabGroups * kGroupParts>(Sums<kCount>(strip_, 0, column_tile));
            const auto add = [&](int run, int step, Ints upper, Ints lower) {
              parts[16 * run / kColumns].add(step, upper, lower);
            };
            unrolled<4>([&](auto thread) { decode(tile, slab, thread, pair, prefetcher, add); });
            unrolled<kSlabGroups>([&](auto group) {
              Sums<kCount>& sums = parts[group * kGroupParts];
              unrolled<kGroupParts>([&](auto i) { sums.take(parts[(group * kGroupParts) + i]); });
              add_group(groups, sums, pair, (slab * kSlabGroups) + group);
            });
          }
          add_groups(groups, 0, column_tile, pair);
        });
  }

  [[gnu::flatten]] void keep_decoded(const std::byte* tile, int pair, Prefetcher& prefetcher) {
    const auto keep = [&](int /*run*/, int step, Ints upper, Ints lower) {
      weights_[step] = {upper, lower};
    };
#pragma GCC unroll 1
    for (int slab = 0; slab < kSlabs; ++slab) {
      unrolled<4>([&](auto thread) { decode(tile, slab, thread, pair, prefetcher, keep); });
    }
  }

  template <int kCount>
  [[gnu::noinline, gnu::flatten]] void multiply_decoded(int first, int64_t column_tile,
                                                        int pair) const {
    constexpr int kPartSteps = kSteps * kPartColumns / kTileColumns;
    constexpr int kGroupSteps = kSteps / kGroups;
    GroupSums<kCount> groups{};
#pragma GCC unroll 1
    for (int group = 0; group < kGroups; ++group) {
      Sums<kCount> sums(strip_, first, column_tile);
#pragma GCC unroll 1
      for (int step = group * kGroupSteps; step < (group + 1) * kGroupSteps; step += kPartSteps) {
        unrolled<kPartSteps>(
            [&](auto i) { sums.add(step + i, weights_[step + i][0], weights_[step + i][1]); });
        sums.make_room();
      }
      if constexpr (kGroups == 1) {
        add_scaled(sums, first, pair);
      } else {
        add_group(groups, sums, pair, group);
      }
    }
    if constexpr (kGroups > 1) add_groups(groups, first, column_tile, pair);
  }

  template <int kCount>
  void add_scaled(const Sums<kCount>& sums, int first, int pair) const {
    StripSums* totals = strip_.sums + first;
    unrolled<2>([&](auto half) {
      const int row = pair + (half * kTilePairs);
      unrolled<kCount>([&](auto i) {
        add_to_total<Dot>(totals[i], row, sums.of(i, half), scales_, *sums.inputs[i]);
      });
    });
  }

  template <int kCount>
  void add_group(GroupSums<kCount>& groups, const Sums<kCount>& sums, int pair, int group) const {
    unrolled<2 * kCount>([&](auto i) {
      const int row = pair + (i % 2 * kTilePairs);
      Floats& sum = groups.of_input[i / 2][i % 2];
      sum = Isa::multiply_add(
          centred<Dot>(sums.of(i / 2, i % 2), row, scales_, *sums.inputs[i / 2], group),
          load<Floats>(&scales_.scales[group][row]), sum);
    });
  }

  template <int kCount>
  void add_groups(const GroupSums<kCount>& groups, int first, int64_t column_tile, int pair) const {
    unrolled<2 * kCount>([&](auto i) {
      const Input& input = at_byte<Input>(strip_.inputs[first + (i / 2)], 0)[column_tile];
      float* total = &strip_.sums[first + (i / 2)][pair + (i % 2 * kTilePairs)];
      store(total,
            Isa::multiply_add(groups.of_input[i / 2][i % 2],
                              broadcast<Floats>(input.scale * Dot::kUnit), load<Floats>(total)));
    });
  }

  const Strip& strip_;
  Dot dot_;
  TileScales<Isa, kGroups, true> scales_;
  std::array<Ints, 2> weights_[kSteps];  // The pairs' upper rows, and their lower ones.
};

// `NibbleDot` is a Dot for int4 or FP4 weights.
template <template <WeightType> class NibbleDot>
void multiply_nibbles(const Strip& strip) {
  using Int4 = NibbleDot<WeightType::Int4>;
  using Fp4 = NibbleDot<WeightType::Fp4>;
  const bool is_fp4 = strip.matrix.scheme.weights == WeightType::Fp4;
  const int groups = strip.matrix.groups_per_tile;
  if (groups == 1) return IntegerKernel<Int4>(strip).run();
  if (groups == 2) return IntegerKernel<Int4, 2>(strip).run();
  if (groups == 4 && is_fp4) return IntegerKernel<Fp4, 4>(strip).run();
  if (groups == 4) return IntegerKernel<Int4, 4>(strip).run();
  if (is_fp4) return IntegerKernel<Fp4, 8>(strip).run();
  IntegerKernel<Int4, 8>(strip).run();
}

template <WeightType kType>
inline constexpr UnsignedCodes kUnsignedCodes =
    unsigned_codes(kType == WeightType::Fp4 ? NibbleEncoding::Plain : NibbleEncoding::PlusEight);

}  // namespace
}  // namespace moeq::cpu
