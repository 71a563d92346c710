// 64 bits by which ranks tell whether they hold the same bytes. It is a sum with a term for every
// eight bytes, so any number of threads, on the CPU or a GPU, come to the same value.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/any_processor.hpp"

namespace moeq::exchange {

struct Digest {
  // The last word is partial or empty, so that the seed counts even where there are no bytes.
  [[nodiscard]] constexpr std::int64_t words() const { return (size / 8) + 1; }

  [[nodiscard]] MOEQ_ANY_PROCESSOR std::uint64_t term(std::int64_t index) const {
    std::uint64_t word = 0;
    if (index < size / 8 && reinterpret_cast<std::uintptr_t>(bytes) % 8 == 0) {
      word = reinterpret_cast<const std::uint64_t*>(bytes)[index];
    } else {
      for (std::int64_t at = index * 8; at < size && at < (index + 1) * 8; ++at) {
        word |= static_cast<std::uint64_t>(bytes[at]) << (at % 8 * 8);
      }
    }
    // Each step can be undone, so a change of one word always changes the sum.
    constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15;
    word += ((seed << 32) + static_cast<std::uint64_t>(index) + 1) * kOdd;
    for (int round = 0; round < 2; ++round) word = (word ^ (word >> 32)) * kOdd;
    return word ^ (word >> 32);
  }

  const std::byte* bytes;
  std::int64_t size;
  std::uint64_t seed;  // Of 32 bits.
};

}  // namespace moeq::exchange
