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

#include "cpu/avx512.hpp"
#include "cpu/float_kernel.hpp"
#include "cpu/integer_kernel.hpp"

namespace moeq::cpu {
namespace {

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
