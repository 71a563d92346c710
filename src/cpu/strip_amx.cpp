// The integer kernel on AMX. A group's sums are exact, and are scaled by the same steps as in
// integer_kernel.hpp, so the results have the same bits.
//
// Here a lane is an input, and no longer a row. A pair's bytes of a slab then become a row of AMX's
// first operand as they lie, and only the inputs are transposed, once for many strips.
//
//   registers 0 to 3   sums of 16 rows and 16 inputs
//   4 and 5            inputs, in turns, since these registers are not renamed
//   6 and 7            weights, likewise
#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/amx.hpp"
#include "cpu/simd_prelude.hpp"

#ifdef __clang__
#pragma clang attribute push(                                                  \
    __attribute__((target("avx2,fma,avx512bw,avx512vl,avx512dq,avx512vbmi"))), \
    apply_to = function)
#else
#pragma GCC target("avx2,fma,avx512bw,avx512vl,avx512dq,avx512vbmi")
#endif

#include "cpu/avx512.hpp"

namespace moeq::cpu {
namespace {

using Ints = Avx512::Ints;
using Floats = Avx512::Floats;

constexpr int kLanes = Avx512::kLanes;
constexpr int kQuarters = kTileRows / kLanes;

// One tile's part of 16 inputs.
struct InputBlock {
  Ints codes[kTileColumns / 4];  // Four columns in each lane.
  Floats sums[kMaxAmxGroups];
  Floats scales;
};

// Weights are signed bytes, row by row.
class Decoder {
 public:
  using Rows = Ints[kTileRows][kTileColumns / 64];

  explicit Decoder(const MatrixLayout& matrix)
      : has_nibbles_(matrix.scheme.weight_bits() == 4),
        multipliers_offset_(matrix.scheme.has_two_levels() ? matrix.scales_offset : 0) {
    const UnsignedCodes& codes = unsigned_codes_of(matrix);
    // vpermb looks at six bits, so the table repeats, and no mask is needed.
    for (int i = 0; i < 64; ++i)
      table_[i] = codes.of_nibble[i % 16] - static_cast<int>(codes.offset);
  }

  // Eight pairs. Their words go from the order (thread, run) to (run, thread).
  void decode(const std::byte* tile, int first_pair, Rows& rows) const {
    const auto words = [&](int slab, int pair) {
      return load<Ints>(tile + (slab * kSlabBytes) + (pair * kPairBytes));
    };
    const auto table = __m512i(table_);
    const auto look_up = [&](Ints nibbles) {
      return Ints(_mm512_maskz_permutexvar_epi8(~0ULL, __m512i(nibbles), table));
    };
    const auto for_each_half = [&](const auto& work) {
      for (int pair = first_pair; pair < first_pair + 8; ++pair)
        unrolled<2>([&](auto half) { work(pair, half); });
    };
    const auto nibbles_of = [&](int pair, int half) {
      const Ints stored = words(half, pair);
      return __builtin_shufflevector(stored, stored, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7,
                                     11, 15);
    };
    if (multipliers_offset_ != 0) {
      for_each_half([&](int pair, int half) {
        const auto* multipliers =
            at_byte<std::uint8_t>(tile, multipliers_offset_ + (4 * pair) + half);
        const Ints both = nibbles_of(pair, half);
        rows[pair][half] = multiplied(both, multipliers[0]);
        rows[pair + kTilePairs][half] = multiplied(both >> 4, multipliers[2]);
      });
      return;
    }
    if (has_nibbles_) {
      for_each_half([&](int pair, int half) {
        const Ints both = nibbles_of(pair, half);
        rows[pair][half] = look_up(both);
        rows[pair + kTilePairs][half] = look_up(both >> 4);
      });
      return;
    }
    for_each_half([&](int pair, int half) {
      const Ints a = words(2 * half, pair);
      const Ints b = words((2 * half) + 1, pair);
      rows[pair][half] =
          __builtin_shufflevector(a, b, 0, 4, 8, 12, 2, 6, 10, 14, 16, 20, 24, 28, 18, 22, 26, 30);
      rows[pair + kTilePairs][half] =
          __builtin_shufflevector(a, b, 1, 5, 9, 13, 3, 7, 11, 15, 17, 21, 25, 29, 19, 23, 27, 31);
    });
  }

 private:
  // Two groups, each through the table of its multiplier.
  static Ints multiplied(Ints nibbles, std::uint8_t multipliers) {
    static constexpr auto kProducts = [] {
      std::array<std::array<std::int8_t, kTwoLevelGroup>, 16> tables{};
      for (int m = 0; m < 16; ++m) {
        for (int i = 0; i < kTwoLevelGroup; ++i)
          tables[m][i] = static_cast<std::int8_t>(((i % 16) - 8) * decode_multiplier(m));
      }
      return tables;
    }();
    const __m512i table =
        _mm512_inserti32x8(_mm512_castsi256_si512(load<__m256i>(&kProducts[multipliers % 16])),
                           load<__m256i>(&kProducts[multipliers / 16]), 1);
    return Ints(_mm512_shuffle_epi8(table, __m512i(nibbles & 0x0F0F0F0F)));
  }

  bool has_nibbles_;
  int multipliers_offset_;  // 0 without two levels.
  Avx512::Bytes table_{};
};

template <int kGroups, bool kHasZeroPoints>
class AmxKernel {
  static constexpr int kGroupColumns = kTileColumns / kGroups;
  static constexpr int kPartColumns = std::min(kGroupColumns, 64);
  static constexpr int kParts = kTileColumns / kPartColumns;

  static constexpr amx::Shapes kShapes = [] {
    amx::Shapes shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.rows[tile] = tile == 4 || tile == 5 ? kPartColumns / 4 : kLanes;
      shapes.row_bytes[tile] = tile < 6 ? sizeof(Ints) : kPartColumns;
    }
    return shapes;
  }();

  static constexpr int sums_register(int quarter, int group) {
    return ((quarter * kGroups) + group) % 4;
  }

 public:
  explicit AmxKernel(const Strip& strip)  // NOLINT(*-member-init)
      : strip_(strip),
        blocks_(static_cast<int>(ceil_div(std::ssize(strip.inputs), kLanes))),
        lines_per_step_(
            static_cast<int>(ceil_div(strip.matrix.tile_bytes, 64 * kQuarters * (blocks_ + 1)))),
        unit_(strip.matrix.scheme.weights == WeightType::Fp4 ? unsigned_codes_of(strip.matrix).unit
                                                             : 1),
        decoder_(strip.matrix),
        scales_(strip.matrix) {
    std::memset(totals_, 0, blocks_ * sizeof(totals_[0]));
  }

  [[gnu::noinline, gnu::flatten]] void run() {
    const MatrixLayout& matrix = strip_.matrix;
    const auto* inputs = at_byte<InputBlock>(strip_.interleaved, 0);
    for (int64_t column_tile = 0; column_tile < matrix.column_tiles;
         ++column_tile, inputs += blocks_) {
      const std::byte* tile = strip_.tile(column_tile);
      wanted_ = tile + matrix.tile_bytes;
      scales_.read(matrix, tile);
      scales_.raise(matrix, strip_.largest_scales);
#pragma GCC unroll 1
      for (int pair = 0; pair < kTilePairs; pair += kTilePairs / kQuarters) {
        prefetch();
        decoder_.decode(tile, pair, weights_);
      }
      multiply_tile(inputs);
    }
    for (int input = 0; input < std::ssize(strip_.inputs); ++input) {
      const auto* totals = at_byte<float>(totals_[input / kLanes], 0) + (input % kLanes);
      for (int row = 0; row < kTileRows; ++row) strip_.sums[input][row] += totals[row * kLanes];
    }
  }

 private:
  // A few lines of the next tile in every step. In one burst, the core would wait for memory and
  // then leave it idle.
  void prefetch() {
    for (int line = 0; line < lines_per_step_; ++line, wanted_ += 64)
      __builtin_prefetch(wanted_, 0, 2);
  }

  // Each step stores the sums of the one before it, and scales those of the one before that.
  void multiply_tile(const InputBlock* inputs) {
#pragma GCC unroll 1
    for (int block = 0; block < blocks_; ++block) {
      unrolled<kQuarters>([&](auto quarter) {
        constexpr int kQuarter = decltype(quarter)::value;
        if (block > 0 || kQuarter >= 1) keep_sums<(kQuarter + 3) % kQuarters>();
        multiply<kQuarter>(inputs[block]);
        if (block > 0 || kQuarter >= 2)
          add_scaled(inputs, kQuarter < 2 ? block - 1 : block, (kQuarter + 2) % kQuarters);
      });
    }
    keep_sums<3>();
    add_scaled(inputs, blocks_ - 1, 2);
    add_scaled(inputs, blocks_ - 1, 3);
  }

  template <int kQuarter>
  void multiply(const InputBlock& inputs) const {
    unrolled<kParts>([&](auto part) {
      constexpr int kTurn = decltype(part)::value % 2;
      constexpr int kColumn = decltype(part)::value * kPartColumns;
      constexpr int kSums = sums_register(kQuarter, kColumn / kGroupColumns);
      if (kColumn % kGroupColumns == 0) registers_.clear<kSums>();
      if (kQuarter == 0 || kParts > 2)
        registers_.load<4 + kTurn>(&inputs.codes[kColumn / 4], sizeof(Ints));
      registers_.load<6 + kTurn>(at_byte(weights_[kQuarter * kLanes], kColumn), kTileColumns);
      registers_.multiply<kSums, 6 + kTurn, 4 + kTurn>();
    });
  }

  template <int kQuarter>
  void keep_sums() {
    unrolled<kGroups>([&](auto group) {
      registers_.store<sums_register(kQuarter, decltype(group)::value)>(sums_[kQuarter % 2][group],
                                                                        sizeof(Ints));
    });
  }

  void add_scaled(const InputBlock* all, int block, int quarter) {
    prefetch();
    const InputBlock& inputs = all[block];
    const Floats input_scales = kGroups == 1 ? inputs.scales : inputs.scales * unit_;
    unrolled<kLanes>([&](int i) {
      const int row = (quarter * kLanes) + i;
      const auto centred = [&](int group) {
        const Floats sums = __builtin_convertvector(sums_[quarter % 2][group][i], Floats);
        if constexpr (!kHasZeroPoints) return sums;
        return Avx512::multiply_add(broadcast<Floats>(-scales_.zero_points[group][row]),
                                    inputs.sums[group], sums);
      };
      Floats& total = totals_[block][row];
      if constexpr (kGroups == 1) {
        total = Avx512::multiply_add(centred(0), scales_.scales[0][row] * input_scales, total);
      } else {
        Floats sum{};
        unrolled<kGroups>([&](auto group) {
          sum = Avx512::multiply_add(centred(group), broadcast<Floats>(scales_.scales[group][row]),
                                     sum);
        });
        total = Avx512::multiply_add(sum, input_scales, total);
      }
    });
  }

  const Strip& strip_;
  int blocks_;
  int lines_per_step_;
  float unit_;
  const std::byte* wanted_ = nullptr;
  Decoder decoder_;
  amx::Registers registers_{kShapes};
  TileScales<Avx512, kGroups, true> scales_;
  Decoder::Rows weights_;
  Ints sums_[2][kGroups][kLanes];
  Floats totals_[ceil_div(kMaxStripInputs, kLanes)][kTileRows];
};

template <int kGroups>
void multiply_groups(const Strip& strip) {
  if (strip.matrix.scheme.zero_points) return AmxKernel<kGroups, true>(strip).run();
  AmxKernel<kGroups, false>(strip).run();
}

template <class Input>
void interleave_inputs(const MatrixLayout& matrix, std::span<const std::byte* const> inputs,
                       InputBlock* block) {
  for (int64_t tile = 0; tile < matrix.column_tiles; ++tile) {
    for (std::size_t first = 0; first < inputs.size(); first += kLanes, ++block) {
      const std::size_t count = std::min<std::size_t>(kLanes, inputs.size() - first);
      if (count < kLanes) std::memset(block, 0, sizeof(*block));
      for (std::size_t lane = 0; lane < count; ++lane) {
        const Input& input = at_byte<Input>(inputs[first + lane], 0)[tile];
        const auto put = [&](auto& vector, const void* value) {
          std::memcpy(at_byte(&vector, 4 * lane), value, 4);
        };
        for (int step = 0; step < kTileColumns / 4; ++step)
          put(block->codes[step], &input.codes[4 * step]);
        for (int group = 0; group < groups_once_multiplied(matrix); ++group)
          put(block->sums[group], &input.sums[group]);
        put(block->scales, &input.scale);
      }
    }
  }
}

}  // namespace

Buffer interleave_for_amx(const MatrixLayout& matrix, std::span<const std::byte* const> inputs) {
  Buffer memory = host_buffer(matrix.column_tiles * ceil_div(std::ssize(inputs), kLanes) *
                              int64_t{sizeof(InputBlock)});
  auto* interleave = groups_once_multiplied(matrix) == 1
                         ? interleave_inputs<InputForGroups<std::int8_t, 1>>
                         : interleave_inputs<InputForGroups<std::int8_t, kMaxAmxGroups>>;
  interleave(matrix, inputs, at_byte<InputBlock>(memory.get(), 0));
  return memory;
}

void multiply_amx(const Strip& strip) {
  const int groups = groups_once_multiplied(strip.matrix);
  if (groups == 1) return multiply_groups<1>(strip);
  if (groups == 2) return multiply_groups<2>(strip);
  multiply_groups<kMaxAmxGroups>(strip);
}

}  // namespace moeq::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
