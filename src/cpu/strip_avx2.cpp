#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/simd_prelude.hpp"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "cpu/float_kernel.hpp"
#include "cpu/integer_kernel.hpp"
#include "cpu/one_input_kernel.hpp"

namespace moeq::cpu {
namespace {

struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  using Ints = std::int32_t __attribute__((vector_size(32)));
  using Shorts = std::int16_t __attribute__((vector_size(32)));
  using Bytes = std::uint8_t __attribute__((vector_size(32)));
  using Floats = float __attribute__((vector_size(32)));

  static Ints gather(const std::byte* first) {
    return Ints(_mm256_set_m128i(load<__m128i>(first + (4 * kPairBytes)), load<__m128i>(first)));
  }
  static Ints load_shorts(const std::byte* first) {
    return Ints(_mm256_cvtepu16_epi32(load<__m128i>(first)));
  }
  static bool has_zero(Bytes bytes) { return _mm256_movemask_epi8(__m256i(bytes == 0)) != 0; }
  static Shorts even_bytes_times_16(Bytes bytes) {
    return Shorts(_mm256_maddubs_epi16(_mm256_set1_epi16(16), __m256i(bytes)));
  }
  static Floats multiply_add(Floats a, Floats b, Floats c) {
    Floats sum = _mm256_fmadd_ps(a, b, c);
    asm volatile("" : "+x"(sum));  // GCC would put those of one sum next to each other.
    return sum;
  }
  static std::array<Floats, 2> widen(Shorts halves) {
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves))),
            _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1))};
  }
};

using Ints = Avx2::Ints;

// Otherwise GCC puts off the additions, and runs out of registers for the products.
Ints in_order(__m256i sum) {
  asm volatile("" : "+x"(sum));
  return Ints(sum);
}

// vpmaddubsw takes the weights unsigned. A lane of 16 bits has half of the columns, and holds
// sixteen products of 15 and -128, or eight of FP4's 24.
template <WeightType kType>
struct NibbleDot {
  using Isa = Avx2;
  using Code = std::int8_t;
  static constexpr int kBits = 4;
  static constexpr int kInputsAtOnce = 4;
  static constexpr float kOffset = kUnsignedCodes<kType>.offset;
  static constexpr float kUnit = kUnsignedCodes<kType>.unit;
  static constexpr int kInputsToStream = 3;
  static constexpr int kColumnsInOneSum = kType == WeightType::Fp4 ? 16 : 32;

  explicit NibbleDot(const MatrixLayout& matrix)
      : codes(_mm256_broadcastsi128_si256(load<__m128i>(&unsigned_codes_of(matrix).of_nibble))) {}

  [[nodiscard]] Ints decode(Ints nibbles) const {
    return Ints(_mm256_shuffle_epi8(codes, __m256i(nibbles & 0x0F0F0F0F)));
  }
  static Ints add(Ints sum, Ints weights, Ints x) {
    return in_order(
        _mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(weights), __m256i(x))));
  }
  static Ints widen(Ints sum) {
    return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
  }

  __m256i codes;
};

using Int4Dot = NibbleDot<WeightType::Int4>;

// With unsigned weights vpmaddubsw would saturate, so both sides take 16 bits. A weight goes into
// the high byte, which needs no sign extension. 128 products of 2^15 and 2^7 fit into a lane.
struct Int8Dot {
  using Isa = Avx2;
  using Code = std::int16_t;
  static constexpr int kBits = 8;
  static constexpr int kInputsAtOnce = 5;
  static constexpr float kOffset = 0;
  static constexpr float kUnit = 1;
  static constexpr int kInputsToStream = 3;
  static constexpr int kColumnsInOneSum = kTileColumns;

  explicit Int8Dot(const MatrixLayout& /*matrix*/) {}

  static Ints decode(Ints word, int part) {
    const __m256i first_two = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(-1, 0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13));
    return Ints(_mm256_shuffle_epi8(__m256i(word), __m256i(Ints(first_two) + (0x02000200 * part))));
  }
  static Ints add(Ints sum, Ints weights, Ints x) {
    return in_order(
        _mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(weights), __m256i(x))));
  }
  static Ints widen(Ints sum) { return sum >> 8; }
};

// The steps of adding across lanes. Each halves the lanes of a pair, and doubles the pairs in a
// vector. The two results of a step are to be added.
using Both = std::array<Ints, 2>;

Both halves_of(Ints a, Ints b) {
  return {Ints(_mm256_blend_epi32(__m256i(a), __m256i(b), 0xF0)),
          Ints(_mm256_permute2x128_si256(__m256i(a), __m256i(b), 0x21))};
}

template <int kUnit>
Both interleaved(Ints a, Ints b) {
  constexpr auto kAll = std::make_integer_sequence<int, Avx2::kLanes>();
  return {interleave<kUnit, 0>(a, b, kAll), interleave<kUnit, 1>(a, b, kAll)};
}

Ints sum_of(const Both& both) { return both[0] + both[1]; }

class Int4Lines {
 public:
  using Dot = Int4Dot;
  using Sums = Both;  // Of the upper row and of the lower, in 16 bits.

  explicit Int4Lines(const MatrixLayout& matrix) : dot_(matrix) {}

  void start_slab(const Dot::Code* input, int slab) {
    const auto by_thread = [&](int first) {
      return Ints(_mm256_permutevar8x32_epi32(load<__m256i>(input + first),
                                              _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7)));
    };
    x_ = interleaved<2>(by_thread(64 * slab), by_thread((64 * slab) + 32));
  }

  [[nodiscard]] Sums add(Sums sums, const std::byte* line) const {
    unrolled<2>([&](auto i) {
      const auto word = load<Ints>(line + (32 * i));
      sums = {Dot::add(sums[0], dot_.decode(word), x_[i]),
              Dot::add(sums[1], dot_.decode(word >> 4), x_[i])};
    });
    return sums;
  }

  static Both rows(const Sums* sums) {
    const auto eight = [&](int row) {
      const auto two = [&](int pair) {
        const auto [a, b] = halves_of(sums[pair][row], sums[pair + 4][row]);
        return Dot::widen(Ints(_mm256_add_epi16(__m256i(a), __m256i(b))));
      };
      return sum_of(interleaved<2>(sum_of(interleaved<1>(two(0), two(1))),
                                   sum_of(interleaved<1>(two(2), two(3)))));
    };
    return {eight(0), eight(1)};
  }

 private:
  Dot dot_;
  Both x_{};
};

// Here the input is the unsigned side of vpmaddubsw, where two products just fit. Its sign goes to
// the weight by a complement, which unlike a negation holds -128:
//
//   w x = ~w |x| + |x|  for x < 0
class Int8Lines {
 public:
  using Dot = Int8Dot;
  using Sums = Ints;  // The lanes alternate between the upper row and the lower.

  explicit Int8Lines(const MatrixLayout& /*matrix*/) {}

  void start_slab(const Dot::Code* input, int slab) {
    input += int64_t{32} * slab;
    const __m256i bytes = _mm256_packs_epi16(load<__m256i>(input), load<__m256i>(input + 16));
    if (slab == 0) of_zeros_ = Ints{};
    unrolled<2>([&](auto i) {
      const __m256i x =
          _mm256_permutevar8x32_epi32(bytes, __m256i(Ints{0, 0, 2, 2, 1, 1, 3, 3} + (4 * int{i})));
      magnitudes_[i] = Ints(_mm256_abs_epi8(x));
      signs_[i] = Ints(_mm256_cmpgt_epi8(_mm256_setzero_si256(), x));
      of_zeros_ += multiply(Ints{}, i);
    });
  }

  [[nodiscard]] Sums add(Sums sums, const std::byte* line) const {
    return sums + multiply(load<Ints>(line), 0) + multiply(load<Ints>(line + 32), 1);
  }

  [[nodiscard]] Both rows(const Sums* sums) const {
    const auto two = [&](int pair) {
      return sum_of(halves_of(sums[pair] - of_zeros_, sums[pair + 4] - of_zeros_));
    };
    return interleaved<2>(sum_of(interleaved<1>(two(0), two(1))),
                          sum_of(interleaved<1>(two(2), two(3))));
  }

 private:
  [[nodiscard]] Ints multiply(Ints weights, int half) const {
    return Int4Dot::widen(
        Ints(_mm256_maddubs_epi16(__m256i(magnitudes_[half]), __m256i(weights ^ signs_[half]))));
  }

  Both magnitudes_{};
  Both signs_{};
  Ints of_zeros_{};  // What the complements leave in every pair's sums.
};

}  // namespace

void multiply_floats_avx2(const Strip& strip) { multiply_floats<Avx2>(strip); }
void multiply_nibbles_avx2(const Strip& strip) { multiply_nibbles<NibbleDot>(strip); }
void multiply_int8_avx2(const Strip& strip) { IntegerKernel<Int8Dot>(strip).run(); }
void stream_int4_avx2(std::span<const Strip> strips) { stream<Int4Lines>(strips); }
void stream_int8_avx2(std::span<const Strip> strips) { stream<Int8Lines>(strips); }

StripSums typical_scales_avx2(const MatrixLayout& matrix, const std::byte* tile) {
  TileScales<Avx2, kMaxGroupsPerTile> scales(matrix);
  scales.read(matrix, tile);
  StripSums typical{};
  scales.raise(matrix, &typical);
  return typical;
}

}  // namespace moeq::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
