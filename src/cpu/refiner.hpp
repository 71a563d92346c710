// Adds an input's later terms to its sums, until they pass the error check. That is decided for
// each input and strip by itself, so a result depends neither on the batch nor on the tasks.
#pragma once

#include <functional>
#include <vector>

#include "cpu/error_check.hpp"
#include "cpu/product.hpp"

namespace moeq::cpu {

class Refiner {
 public:
  // Gives an input's values again, as prepare() got them. Few are asked for, so none are kept.
  using Read = std::function<void(int64_t input, std::span<float> values)>;

  Refiner(const Product& product, const std::byte* block, std::span<const std::byte* const> inputs,
          ErrorCheck check, Read read);

  // Takes what the product made of the inputs' first terms.
  void refine(int64_t row_tile, const StripSums& largest_scales, StripSums* sums);

  // For down: the number of strips so far that magnified the errors of this input.
  [[nodiscard]] int magnifying_strips(int64_t input) const { return magnifying_[input]; }

 private:
  // They are made when a strip first needs them, and serve the next strips too.
  struct LaterTerms {
    std::vector<float> rest;
    std::vector<std::vector<std::byte>> terms;
  };

  const std::byte* later_term(std::size_t input, std::size_t index);
  void add_terms(int64_t row_tile, std::uint64_t pending, std::size_t index, StripSums* sums);

  const Product& product_;
  const std::byte* block_;
  std::span<const std::byte* const> inputs_;
  Read read_;
  ErrorCheck check_;
  std::array<float, kMaxStripInputs> levels_{};
  std::array<int, kMaxStripInputs> magnifying_{};
  std::vector<LaterTerms> later_;
};

}  // namespace moeq::cpu
