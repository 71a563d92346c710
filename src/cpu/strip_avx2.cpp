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

namespace moeq::cpu {
namespace {

struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  using Ints = std::int32_t __attribute__((vector_size(32)));
  using Shorts = std::int16_t __attribute__((vector_size(32)));
  using Floats = float __attribute__((vector_size(32)));

  static Ints gather(const std::byte* first) {
    return Ints(_mm256_set_m128i(load<__m128i>(first + (4 * kPairBytes)), load<__m128i>(first)));
  }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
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

// vpmaddubsw takes the weights unsigned. Sixteen products of 15 and -128 fit into 16 bits.
struct Int4Dot {
  using Isa = Avx2;
  using Code = std::int8_t;
  static constexpr int kBits = 4;
  static constexpr int kInputsAtOnce = 4;
  static constexpr float kOffset = 8;
  static constexpr int kInputsToStream = 3;
  static constexpr bool kSumsIn16Bits = true;

  explicit Int4Dot(const MatrixLayout& matrix)
      : codes(_mm256_broadcastsi128_si256(load<__m128i>(&kUnsignedCodes[matrix.zigzag()]))) {}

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

  // For one input, it is cheaper to turn that into the order of the tile and to add across lanes.
  // Returns the sums of the upper rows of eight pairs, and of the lower ones.
  std::array<Ints, 2> sum_rows(const std::byte* pairs, const Code* input,
                               Prefetcher& prefetcher) const {
    __m256i x[4];
    unrolled<2>([&](auto slab) {
      const __m256i by_thread = _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7);
      const auto first = _mm256_permutevar8x32_epi32(load<__m256i>(input + (64 * slab)), by_thread);
      const auto last =
          _mm256_permutevar8x32_epi32(load<__m256i>(input + (64 * slab) + 32), by_thread);
      x[2 * slab] = _mm256_unpacklo_epi64(first, last);
      x[(2 * slab) + 1] = _mm256_unpackhi_epi64(first, last);
    });
    using Both = std::array<Ints, 2>;
    const auto one = [&](int pair) {
      prefetcher.advance<2>();
      Both sums{};
      unrolled<4>([&](auto i) {
        const auto word =
            load<Ints>(pairs + (i / 2 * kSlabBytes) + (pair * kPairBytes) + (i % 2 * 32));
        sums = {add(sums[0], decode(word), Ints(x[i])),
                add(sums[1], decode(word >> 4), Ints(x[i]))};
      });
      return sums;
    };
    const auto merge = [&](const Both& a, const Both& b, const auto& how) {
      return Both{how(__m256i(a[0]), __m256i(b[0])), how(__m256i(a[1]), __m256i(b[1]))};
    };
    // GCC builds a lambda that cannot capture for the baseline too, and warns of its vectors.
    // Each step halves the lanes of a pair, and doubles the pairs in a vector.
    const auto two = [&](int pair) {
      const Both first = one(pair);
      return merge(first, one(pair + 4), [&](__m256i a, __m256i b) {
        return widen(Ints(_mm256_add_epi16(_mm256_blend_epi32(a, b, 0xF0),
                                           _mm256_permute2x128_si256(a, b, 0x21))));
      });
    };
    const auto four = [&](int pair) {
      const Both first = two(pair);
      return merge(first, two(pair + 1), [&](__m256i a, __m256i b) {
        return Ints(_mm256_unpacklo_epi32(a, b)) + Ints(_mm256_unpackhi_epi32(a, b));
      });
    };
    const Both first = four(0);
    return merge(first, four(2), [&](__m256i a, __m256i b) {
      return Ints(_mm256_unpacklo_epi64(a, b)) + Ints(_mm256_unpackhi_epi64(a, b));
    });
  }

  __m256i codes;
};

// vpmaddubsw would saturate, so both sides take 16 bits. A weight goes into the high byte, which
// needs no sign extension. 128 products of 2^15 and 2^7 fit into a lane.
struct Int8Dot {
  using Isa = Avx2;
  using Code = std::int16_t;
  static constexpr int kBits = 8;
  static constexpr int kInputsAtOnce = 5;
  static constexpr float kOffset = 0;
  static constexpr int kInputsToStream = 3;
  static constexpr bool kSumsIn16Bits = false;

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

}  // namespace

void multiply_floats_avx2(const Strip& strip) { multiply_floats<Avx2>(strip); }
void multiply_int4_avx2(const Strip& strip) { IntegerKernel<Int4Dot>(strip).run(); }
void multiply_int8_avx2(const Strip& strip) { IntegerKernel<Int8Dot>(strip).run(); }

}  // namespace moeq::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
