#include "core/crc32c.hpp"

#include <array>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace moeq {
namespace {

// A state is a polynomial over GF(2), modulo Castagnoli's. Its top bit is the constant term.
constexpr std::uint32_t kOne = 0x80000000;

constexpr std::uint32_t times_x(std::uint32_t state) {
  return (state >> 1) ^ ((state & 1) * 0x82F63B78);
}

constexpr std::uint32_t product(std::uint32_t first, std::uint32_t second) {
  std::uint32_t result = 0;
  for (; first != 0; first <<= 1, second = times_x(second)) result ^= (first >> 31) * second;
  return result;
}

// A CRC is linear: a run's state is that of the run alone, xor what as many zeros make of the
// earlier state. They multiply it by this, x to the number of their bits.
constexpr std::uint32_t factor_of_zeros(std::uint64_t bytes) {
  std::uint32_t result = kOne;
  for (std::uint32_t power = kOne >> 8; bytes != 0; bytes >>= 1, power = product(power, power)) {
    if ((bytes & 1) != 0) result = product(result, power);
  }
  return result;
}

constexpr std::array<std::uint32_t, 256> kTable = [] {
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
    std::uint32_t state = byte;
    for (int bit = 0; bit < 8; ++bit) state = times_x(state);
    table[byte] = state;
  }
  return table;
}();

#ifdef __x86_64__
#define MOEQ_SSE42 __attribute__((target("sse4.2")))

constexpr std::size_t kRunBytes = 8192;

MOEQ_SSE42 std::uint64_t add_word(std::uint64_t state, const std::byte* bytes) {
  std::uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return _mm_crc32_u64(state, word);
}

// What a run of zeros makes of each bit of the state.
constexpr std::array<std::uint64_t, 32> kBitsAfterRun = [] {
  std::array<std::uint64_t, 32> states{};
  for (std::size_t bit = 0; bit < states.size(); ++bit) {
    states[bit] = product(std::uint32_t{1} << bit, factor_of_zeros(kRunBytes));
  }
  return states;
}();

std::uint64_t append_run(std::uint64_t earlier, std::uint64_t run) {
  for (std::size_t bit = 0; bit < 32; ++bit) run ^= ((earlier >> bit) & 1) * kBitsAfterRun[bit];
  return run;
}

// Consumes all whole words. The instruction takes three cycles, so three runs go side by side.
MOEQ_SSE42 std::uint32_t add_words(std::span<const std::byte>& bytes, std::uint64_t state) {
  for (; bytes.size() >= 3 * kRunBytes; bytes = bytes.subspan(3 * kRunBytes)) {
    std::uint64_t second = 0;
    std::uint64_t third = 0;
    for (std::size_t i = 0; i < kRunBytes; i += 8) {
      state = add_word(state, &bytes[i]);
      second = add_word(second, &bytes[kRunBytes + i]);
      third = add_word(third, &bytes[(2 * kRunBytes) + i]);
    }
    state = append_run(append_run(state, second), third);
  }
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) state = add_word(state, bytes.data());
  return static_cast<std::uint32_t>(state);
}

#define MOEQ_CLMUL __attribute__((target("sse4.2,avx512f,vpclmulqdq")))

// Consumes all whole rows of 256 bytes, several times as fast. A row is folded into the next: each
// 8 of its bytes are multiplied by x to the number of bits by which they move, which leaves the
// checksum as it is. The instruction itself multiplies a factor in a low half by x^33.
MOEQ_CLMUL std::uint32_t add_rows(std::span<const std::byte>& bytes, std::uint32_t state) {
  constexpr std::size_t kRow = 256;
  constexpr std::int64_t kOfFirst = product(factor_of_zeros(kRow + 3), kOne >> 7);
  constexpr std::int64_t kOfSecond = product(factor_of_zeros(kRow - 5), kOne >> 7);
  if (bytes.size() < kRow) return state;
  const __m512i factors = _mm512_set4_epi64(kOfSecond, kOfFirst, kOfSecond, kOfFirst);
  __m512i row[kRow / 64];
  std::memcpy(row, bytes.data(), kRow);
  row[0] ^= _mm512_maskz_set1_epi32(1, static_cast<int>(state));
  for (bytes = bytes.subspan(kRow); bytes.size() >= kRow; bytes = bytes.subspan(kRow)) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < std::size(row); ++i) {
      row[i] = _mm512_clmulepi64_epi128(row[i], factors, 0x00) ^
               _mm512_clmulepi64_epi128(row[i], factors, 0x11) ^ _mm512_loadu_si512(&bytes[64 * i]);
    }
  }
  std::span<const std::byte> folded = std::as_bytes(std::span(row));
  return add_words(folded, 0);
}
#endif

}  // namespace

std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t previous) {
  std::uint32_t state = ~previous;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq"))
    state = add_rows(bytes, state);
  if (__builtin_cpu_supports("sse4.2")) state = add_words(bytes, state);
#endif
  for (const std::byte byte : bytes) {
    state = (state >> 8) ^ kTable[(state ^ std::to_integer<std::uint32_t>(byte)) & 0xFF];
  }
  return ~state;
}

std::uint32_t crc32c_of_both(std::uint32_t first, std::uint32_t second, std::int64_t second_bytes) {
  return product(first, factor_of_zeros(second_bytes)) ^ second;
}

}  // namespace moeq
