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

// A nibble u stands for u - 8, so u * m + (128 - 8 * m) is the weight plus 128. That fits a byte,
// so it comes out right for two bytes at once, whatever the terms borrow from each other.
struct TwoLevelDot : VnniDot {
  using Shorts = std::uint16_t __attribute__((vector_size(64)));
  static constexpr int kBits = 4;
  static constexpr float kOffset = 128;
  static constexpr float kUnit = 1;

  explicit TwoLevelDot(const MatrixLayout& /*matrix*/) {}  // NOLINT(*-member-init)

  void take(Ints words) {
    static constexpr auto kFactors = [] {
      std::array<std::uint16_t, 32> both_halves{};
      for (int i = 0; i < 32; ++i)
        both_halves[i] = static_cast<std::uint16_t>(decode_multiplier(i / 2));
      return both_halves;
    }();
    const auto table = load<Shorts>(&kFactors);
    const Shorts bases = 0x8080 - (table * 0x0808);
    unrolled<2 * kTwoLevelGroups>([&](auto i) {
      const auto nibbles = __m512i(words >> (4 * i));
      factors[i] = Shorts(_mm512_maskz_permutexvar_epi32(kAllLanes, nibbles, __m512i(table)));
      addends[i] = Shorts(_mm512_maskz_permutexvar_epi32(kAllLanes, nibbles, __m512i(bases)));
    });
  }

  [[nodiscard]] Ints decode(Ints nibbles, int index) const {
    return Ints((Shorts(nibbles & 0x0F0F0F0F) * factors[index]) + addends[index]);
  }

  Shorts factors[2 * kTwoLevelGroups];
  Shorts addends[2 * kTwoLevelGroups];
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
void multiply_nibbles_avx512(const Strip& strip) {
  if (strip.matrix.scheme.has_two_levels()) return IntegerKernel<TwoLevelDot>(strip).run();
  multiply_nibbles<NibbleDot>(strip);
}
void multiply_int8_avx512(const Strip& strip) { IntegerKernel<Int8Dot>(strip).run(); }

}  // namespace moeq::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif
