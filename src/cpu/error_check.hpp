// Whether a strip's sums stand far enough above the error that rounding their input left in them.
//
// The input alone cannot tell: what its large values drown may be all that the weights look at. So
// each row's error is estimated from the input's error and the row's scales, and held against what
// the row came to.
#pragma once

#include <vector>

#include "cpu/strip.hpp"
#include "cpu/terms.hpp"

namespace moeq::cpu {

// What becomes of a matrix's outputs.
enum class Role : std::uint8_t {
  GateAndUp,  // Of SwiGLU.
  OtherFunction,
  LoneFactor,  // Gate or up, where they are not fused.
  Down,
  Dense,
};

constexpr bool has_bit(std::uint64_t bits, std::size_t index) { return (bits >> index) % 2 == 1; }

class ErrorCheck {
 public:
  ErrorCheck(const MatrixLayout& matrix, const std::byte* block, Role role,
             const ExpertFunction& function);

  // `largest_scales` are the magnitudes of each row's, and must last until the next strip.
  void start_strip(int64_t row_tile, const StripSums& largest_scales);

  // What doubtful() takes for an input.
  [[nodiscard]] float level_of(const Norms& errors, const Norms& norms) const;

  // These return a bit for each of up to kMaxStripInputs inputs.

  // Those that might fail either of the next two checks. It is quick, and leaves few.
  [[nodiscard]] std::uint64_t doubtful(const StripSums* sums, std::span<const float> levels) const;

  // Those whose sums are too near to what the errors of their terms come to.
  [[nodiscard]] std::uint64_t too_coarse(const StripSums* sums, std::span<const Norms> errors);

  // For down: those whose sums are far smaller than inputs of these norms would give at random. The
  // matrix then magnifies any error that its input came with.
  [[nodiscard]] std::uint64_t magnifying(const StripSums* sums, std::span<const Norms> norms);

 private:
  std::uint64_t failures(const StripSums* sums, std::span<const Norms> errors, float gain);
  // The same for these scales of the rows.
  [[nodiscard]] std::uint64_t failures_with(const StripSums* sums, std::span<const float> errors,
                                            const StripSums& scales, float norm_of_scales) const;
  void find_shares();

  const MatrixLayout& matrix_;
  const std::byte* block_;
  Role role_;
  const ExpertFunction& function_;
  StripSums biases_{};    // Of the strip.
  float error_gain_ = 0;  // From the error of an input to that of a row, over its scale.
  float norm_gain_ = 0;
  const std::byte* first_tile_ = nullptr;
  const StripSums* largest_of_row_ = nullptr;
  float norm_ = 0;                 // Of those.
  std::vector<StripSums> shares_;  // By tile: (scale / largest_of_row)^2. Empty until needed.
};

}  // namespace moeq::cpu
