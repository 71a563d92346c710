#include "quant/hadamard.hpp"

#include <algorithm>
#include <cmath>

#include "core/cpu_features.hpp"

namespace moeq {
namespace {

// With the distance known, even the rounds shorter than a vector are vectorized.
template <std::size_t kDistance>
void butterflies(std::span<float> values, int block) {
  if (kDistance >= static_cast<std::size_t>(block)) return;
  for (std::size_t first = 0; first < values.size(); first += 2 * kDistance) {
    for (std::size_t i = first; i < first + kDistance; ++i) {
      const float low = values[i];
      const float high = values[i + kDistance];
      values[i] = low + high;
      values[i + kDistance] = low - high;
    }
  }
  if constexpr (kDistance < 512) butterflies<2 * kDistance>(values, block);
}

}  // namespace

MOEQ_VECTORIZED void rotate(std::span<float> values, int block) {
  if (block == 1) return;
  const float normalizer = 1.0F / std::sqrt(static_cast<float>(block));
  for (float& value : values) value *= normalizer;
  butterflies<1>(values, block);
}

int default_hadamard_block(int64_t columns) {
  return static_cast<int>(std::min<int64_t>(columns & -columns, 128));
}

}  // namespace moeq
