// The bytes and scales of FastDeploy's w4afp8 experts. A projection has N outputs and K inputs.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/integer.hpp"

namespace moeq::fastdeploy {

// Unpermuted codes are [K / 2][N]: two's complement, the even input in the low nibble.
constexpr std::uint8_t unpermuted_byte(int even, int odd) {
  return (even & 15) | ((odd & 15) << 4);
}
constexpr int from_twos_complement(int nibble) { return (nibble ^ 8) - 8; }

// Permuted codes are [N][K / 2], though declared like the others: sign and magnitude, with zero as
// minus zero, and no -8. Of each 64 inputs, byte i has input i in its high nibble and i + 32 in its
// low.
constexpr int to_sign_magnitude(int code) { return code > 0 ? code : 8 - code; }
constexpr int from_sign_magnitude(int nibble) { return nibble < 8 ? nibble : 8 - nibble; }
constexpr int64_t high_input_of_byte(int64_t byte) { return (byte / 32 * 64) + (byte % 32); }

// Permuted scales are [N / 128][groups][128], with the two halves of every 16 outputs interleaved.
// With one group that is plain [N].
constexpr int64_t permuted_scale_index(int64_t output, int64_t group, int64_t groups) {
  const int64_t position = (output % 128 / 16 * 16) + (output % 8 * 2) + (output % 16 / 8);
  return (((output / 128 * groups) + group) * 128) + position;
}

// FastDeploy stores the largest magnitudes of weights (A) and of activations (a), where we have
// steps. Its rotation of the activations is not normalized, so it divides A by the root of the
// block, and a comes out that much larger.
struct Units {
  explicit Units(int hadamard_block) : root(std::sqrt(static_cast<float>(hadamard_block))) {}

  [[nodiscard]] float weight_maximum(double scale) const {
    return static_cast<float>(scale * 7 / root);
  }
  [[nodiscard]] double weight_scale(double maximum) const { return maximum * root / 7; }
  [[nodiscard]] float input_maximum(double scale) const {
    return static_cast<float>(scale * 448 * root);
  }
  [[nodiscard]] double input_scale(double maximum) const { return maximum / root / 448; }

  double root;
};

// A permuted scale is A over one of these, 7 * 2^-9 times the top of the activations' range. A
// static one is then divided by r = 1 / a, which is what is stored in a's place.
inline constexpr float kDynamicDivisor = 6.015625F;
inline constexpr float kStaticDivisor = 6.125F;

}  // namespace moeq::fastdeploy
