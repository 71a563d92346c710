// The ranges of the experts' inputs on some text, from which static activation scales are made.
#pragma once

#include <array>
#include <bit>
#include <map>
#include <span>
#include <vector>

#include "core/scheme.hpp"

namespace moeq {

// With fewer tokens, an expert's own maxima say too little about what is to come.
inline constexpr int64_t kMinCalibrationTokens = 16;

struct InputRange {
  // Each takes one token's row, before any rotation.
  void observe_input(std::span<const float> x);
  void observe_hidden(std::span<const float> hidden);
  void merge(const InputRange& other);

  [[nodiscard]] float largest(bool is_down, int hadamard_block) const;

  int64_t tokens = 0;
  float input = 0;
  // For each power of two, so that calibrating need not know the block.
  std::array<float, std::bit_width(unsigned{kMaxHadamardBlock})> rotated_hidden{};
};

struct Calibration {
  [[nodiscard]] bool is_reached(int layer, int expert) const;

  // An expert that too few tokens reached gets the range of its whole layer.
  [[nodiscard]] InputRange range(int layer, int expert) const;

  std::map<int, std::vector<InputRange>> layers;
};

}  // namespace moeq
