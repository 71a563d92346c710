// FP8 and 16-bit activations as a sum of int8 terms, for the integer kernels. The first term rounds
// the values, and each later one rounds what is left of them, in the tiles where that is most.
//
//   | IntegerInput for each tile | errors | norms |
//
// A tile that a term skips has no scale. Norms are those of the values that the term rounds, and
// errors those of what it leaves, or more where that is apt to do more harm than noise would.
#pragma once

#include <span>

#include "core/tensor.hpp"
#include "cpu/strip.hpp"

namespace moeq::cpu {

// L2. In memory, the row's comes first.
struct Norms {
  float of_row;
  std::span<const float> of_tiles;
};

struct TermFormat {
  [[nodiscard]] int64_t tile_bytes() const {
    return type.visit([](auto* input) { return int64_t{sizeof(*input)}; });
  }
  [[nodiscard]] int64_t bytes() const {
    return (tiles * tile_bytes()) + (2 * (1 + tiles) * int64_t{sizeof(float)});
  }
  [[nodiscard]] Norms errors(const std::byte* term) const {
    const auto* first = at_byte<float>(term, tiles * tile_bytes());
    return {*first, std::span(first + 1, tiles)};
  }
  [[nodiscard]] Norms norms(const std::byte* term) const {
    return errors(term + ((1 + tiles) * sizeof(float)));
  }
  // Null if the term skips it.
  [[nodiscard]] const std::byte* tile(const std::byte* term, int64_t index) const;

  // Moves a term out of `rest`, which is whole tiles. `previous` is null for the first. After a few
  // terms nothing is left. A tile that is not finite gets a scale of NaN, and no error.
  void take(std::span<float> rest, const std::byte* previous, std::byte* term) const;

  int64_t tiles = 0;
  InputType type;
  // A tile has outliers if a quarter of its values, zeros aside, are below so many steps.
  float few_steps = 0;
};

}  // namespace moeq::cpu
