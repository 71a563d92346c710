#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/simd_prelude.hpp"

#ifdef __clang__
#pragma clang attribute push(                                                  \
    __attribute__((target("avx2,fma,avx512bw,avx512vl,avx512dq,avx512vnni"))), \
    apply_to = function)
#else
#pragma GCC target("avx2,fma,avx512bw,avx512vl,avx512dq,avx512vnni")
#endif

#include "cpu/float_kernel.hpp"
#include "cpu/integer_kernel.hpp"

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

using Ints = Avx512::Ints;

// vpdpbusd takes the weights unsigned.
struct VnniDot {
  using Isa = Avx512;
  using Code = std::int8_t;
  static constexpr int kInputsAtOnce = 8;
  static constexpr int kInputsToStream = 4;
  static constexpr int kColumnsInOneSum = kTileColumns;

  // With the intrinsic, GCC 12 copies every sum to another register and back.
  static Ints add(Ints sum, Ints weights, Ints x) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    return sum;
  }
  static Ints widen(Ints sum) { return sum; }
};

template <WeightType kType>
struct NibbleDot : VnniDot {
  static constexpr int kBits = 4;
  static constexpr float kOffset = kUnsignedCodes<kType>.offset;
  static constexpr float kUnit = kUnsignedCodes<kType>.unit;

  explicit NibbleDot(const MatrixLayout& matrix)
      : codes(_mm512_maskz_broadcast_i32x4(kAllLanes,
                                           load<__m128i>(&unsigned_codes_of(matrix).of_nibble))) {}

  [[nodiscard]] Ints decode(Ints nibbles) const {
    return Ints(_mm512_shuffle_epi8(codes, __m512i(nibbles & 0x0F0F0F0F)));
  }

  __m512i codes;
};

struct Int8Dot : VnniDot {
  static constexpr int kBits = 8;
  static constexpr float kOffset = 128;
  static constexpr float kUnit = 1;

  explicit Int8Dot(const MatrixLayout& /*matrix*/) {}

  static Ints decode(Ints word, int /*part*/) { return word ^ static_cast<int>(0x80808080); }
};

}  // namespace

void multiply_floats_avx512(const Strip& strip) { multiply_floats<Avx512>(strip); }
void multiply_nibbles_avx512(const Strip& strip) { multiply_nibbles<NibbleDot>(strip); }
void multiply_int8_avx512(const Strip& strip) { IntegerKernel<Int8Dot>(strip).run(); }

}  // namespace moeq::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
