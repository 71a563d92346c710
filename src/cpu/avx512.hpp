// AVX-512 as an `Isa` of simd.hpp. Like that, it comes after the target is switched.
#pragma once

#include "cpu/simd.hpp"

namespace moeq::cpu {
namespace {

// The masked forms of the intrinsics spare GCC 12 a false warning about an undefined operand.
constexpr __mmask16 kAllLanes = 0xFFFF;

struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  using Ints = std::int32_t __attribute__((vector_size(64)));
  using Shorts = std::int16_t __attribute__((vector_size(64)));
  using Bytes = std::uint8_t __attribute__((vector_size(64)));
  using Floats = float __attribute__((vector_size(64)));

  static Ints gather(const std::byte* first) {
    const auto quarter = [&](int i) { return load<__m128i>(first + (4 * i * kPairBytes)); };
    const __m256i low = _mm256_set_m128i(quarter(1), quarter(0));
    const __m256i high = _mm256_set_m128i(quarter(3), quarter(2));
    return Ints(_mm512_inserti32x8(_mm512_castsi256_si512(low), high, 1));
  }
  static Ints load_shorts(const std::byte* first) {
    return Ints(_mm512_maskz_cvtepu16_epi32(kAllLanes, load<__m256i>(first)));
  }
  static bool has_zero(Bytes bytes) {
    return _mm512_testn_epi8_mask(__m512i(bytes), __m512i(bytes)) != 0;
  }
  static Shorts even_bytes_times_16(Bytes bytes) { return Shorts(bytes) << 8 >> 4; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static std::array<Floats, 2> widen(Shorts halves) {
    const auto all = __m512i(halves);
    return {_mm512_maskz_cvtph_ps(kAllLanes, __builtin_shufflevector(all, all, 0, 1, 2, 3)),
            _mm512_maskz_cvtph_ps(kAllLanes, __builtin_shufflevector(all, all, 4, 5, 6, 7))};
  }
};

}  // namespace
}  // namespace moeq::cpu
