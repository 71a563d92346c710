#include "cpu/error_check.hpp"

#include <algorithm>
#include <cfloat>

#include "core/cpu_features.hpp"
#include "core/float_formats.hpp"
#include "cpu/activation.hpp"
#include "cpu/lane_sum.hpp"

namespace moeq::cpu {
namespace {

// The estimated errors that pass, as shares of the values. Gaussian experts and inputs come to 1%
// after SwiGLU, and to 1.3% in an unrotated down.
constexpr float kHiddenLimit = 0.026F;
constexpr float kOutputLimit = 0.022F;

// An ordinary expert's error, times this, is still within the bounds of docs/schemes.md.
constexpr float kMostMagnification = 2.2F;

// How much more error than those limits passes.
float slack_of(const Scheme& scheme, Role role) {
  // Without the other factor there is no telling how much SwiGLU makes of an error.
  if (role == Role::LoneFactor) return 0.1F;
  if (scheme.activations != ActivationType::Fp8) return 1;
  // FP8 has an error of its own: 2.7%, and 4% after SwiGLU.
  return role == Role::GateAndUp || role == Role::OtherFunction ? 2 : 1.5F;
}

constexpr float square(float value) { return value * value; }

// So that a few large rows do not speak for the others, which the next layer may depend on. Of
// Gaussian rows at the limit, one in twenty is below three times its error.
bool few_rows_are_lost(const StripSums& sums, const StripSums& scales, float error) {
  int lost = 0;
  for (int i = 0; i < kTileRows; ++i) lost += std::abs(sums[i]) < scales[i] * (3 * error) ? 1 : 0;
  return lost <= kTileRows / 6;
}

// In L2.
bool outputs_pass(const StripSums& sums, float norm_of_errors) {
  const float unit = kOutputLimit / std::max(norm_of_errors, FLT_MIN);
  return norm_of_errors == 0 ||
         lane_sum<kTileRows>([&](int i) { return square(sums[i] * unit); }) >= 1;
}

// In L2, after SwiGLU. It magnifies the errors of a negative gate, and of a small up whose gate is
// the only open one.
bool hidden_values_pass(const StripSums& sums, const StripSums& scales, float error) {
  const float gain = error / kHiddenLimit;
  std::int32_t largest = 0;
  const float margin = lane_sum<kTilePairs>([&](int i) {
    const float gate = sums[i];
    const float up = sums[kTilePairs + i];
    const float closed = clamp_float(gate, -20, 0);
    // About e^closed, which is within a factor of two of the sigmoid.
    const auto open =
        std::bit_cast<float>(static_cast<int>((closed * 0x1.715476p23F) + 0x3F800000));
    const float slope = clamp_float(-1 - closed, 1.2F, 20);
    // An up of zero may be one that is lost.
    const float most_up = std::abs(up) + (scales[kTilePairs + i] * error);
    const float of_gate = slope * most_up * scales[i];
    const float of_up = gate * scales[kTilePairs + i];
    const float variance = square(open * gain * of_gate) + square(open * gain * of_up);
    largest = std::max(largest, magnitude_bits(variance));
    return square(open * gate * up) - variance;
  });
  // Many errors average out, but a single one may well be twice its estimate.
  return margin >= 3 * std::bit_cast<float>(largest);
}

// The same for any function, by trying it two deviations away in both factors. Its slope would not
// show that a value beyond a clamp may belong within it.
MOEQ_VECTORIZED bool function_passes(const ExpertFunction& function, const StripSums& sums,
                                     const StripSums& biases, const StripSums& scales,
                                     float error) {
  if (error == 0) return true;
  // Gate and up as they are, and then at the corners. Without a gate, two corners move both alike.
  constexpr std::array kGateSteps = {0.0F, 2.0F, -2.0F, 2.0F, -2.0F};
  constexpr std::array kUpSteps = {0.0F, 2.0F, -2.0F, -2.0F, 2.0F};
  const int units = function.has_gate ? kTilePairs : kTileRows;
  const int points = function.has_gate ? 5 : 3;
  const int first_up = kTileRows - units;
  std::array<float, 3 * kTileRows> gates;  // NOLINT(*-member-init)
  std::array<float, 3 * kTileRows> ups;    // NOLINT(*-member-init)
  for (int point = 0; point < points; ++point) {
    const auto moved = [&](int row, float steps) {
      return sums[row] + biases[row] + (steps * error * scales[row]);
    };
    for (int i = 0; i < units; ++i) {
      gates[(point * units) + i] = moved(i, kGateSteps[point]);
      ups[(point * units) + i] = moved(first_up + i, kUpSteps[point]);
    }
  }
  const auto values = std::span(gates).first(static_cast<std::size_t>(points) * units);
  activate(function, gates.data(), ups.data(), values, Kernels::Portable);

  StripSums deviations{};
  for (int point = 1; point < points; ++point) {
    for (int i = 0; i < units; ++i) {
      deviations[i] = std::max(deviations[i], std::abs(values[(point * units) + i] - values[i]));
    }
  }
  // At a corner the errors of gate and up add up, which at random they do not.
  const float gain = (function.has_gate ? 0.4F : 0.5F) / kHiddenLimit;
  std::int32_t largest = 0;
  const float margin = lane_sum<kTileRows>([&](int i) {
    const float variance = square(gain * deviations[i]);
    largest = std::max(largest, magnitude_bits(variance));
    return square(i < units ? values[i] : 0) - variance;
  });
  return margin >= 3 * std::bit_cast<float>(largest);
}

// A row's error is its scale times `error`.
bool rows_pass(Role role, const StripSums& sums, const StripSums& scales, float norm_of_scales,
               float error) {
  if (error == 0) return true;
  if (role == Role::Dense && !few_rows_are_lost(sums, scales, error)) return false;
  return role == Role::GateAndUp ? hidden_values_pass(sums, scales, error)
                                 : outputs_pass(sums, norm_of_scales * error);
}

// A bit for each input that does not pass.
MOEQ_VECTORIZED std::uint64_t failures_of(Role role, const StripSums* sums,
                                          std::span<const float> errors, const StripSums& scales,
                                          float norm_of_scales) {
  static_assert(kMaxStripInputs <= 64);
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < errors.size(); ++i) {
    if (!rows_pass(role, sums[i], scales, norm_of_scales, errors[i])) bits |= std::uint64_t{1} << i;
  }
  return bits;
}

MOEQ_VECTORIZED float norm_of(const StripSums& scales) {
  std::int32_t bits = magnitude_bits(FLT_MIN);
  for (const float scale : scales) bits = std::max(bits, magnitude_bits(scale));
  const auto largest = std::bit_cast<float>(bits);
  const float unit = 1 / largest;
  return largest * std::sqrt(lane_sum<kTileRows>([&](int i) { return square(scales[i] * unit); }));
}

// The root mean square of a matrix's codes less their zero points, by the first rows of its first
// tile. Since these may be unlike the rest, it is no less than Gaussian weights have.
MOEQ_VECTORIZED float code_size_of(const MatrixLayout& matrix, const std::byte* block) {
  constexpr int kBytes = 4 * kPairBytes;
  const auto* tile = at_byte<std::int8_t>(block, matrix.offset);
  const bool has_nibbles = matrix.scheme.weight_bits() == 4;
  const UnsignedCodes& nibbles = unsigned_codes_of(matrix);
  const auto offset = static_cast<int>(nibbles.offset);
  int squares = 0;
  for (int i = 0; i < kBytes; ++i) {
    const int code = has_nibbles ? nibbles.of_nibble[tile[i] & 15] - offset : tile[i];
    squares += code * code;
  }
  const int zero_points = matrix.scheme.zero_points ? matrix.groups_per_tile * kTileRows : 0;
  int offsets = 0;
  for (int i = 0; i < zero_points; ++i) {
    const int zero_point = tile[matrix.zero_points_offset + i];
    offsets += zero_point * zero_point;
  }
  // Zero points count thrice, since some rows have far more than the mean.
  const int mean_square = std::max(squares / kBytes, 3 * offsets / std::max(zero_points, 1));
  const float size = std::sqrt(static_cast<float>(mean_square));
  if (!has_nibbles) return std::max(size, 35.0F);
  return std::max(size * nibbles.unit, matrix.scheme.weights == WeightType::Fp4 ? 2.3F : 3.0F);
}

MOEQ_VECTORIZED void to_shares(StripSums& scales, const StripSums& largest) {
  for (int i = 0; i < kTileRows; ++i) {
    scales[i] = scales[i] == 0 ? 0 : square(std::max(std::abs(scales[i]) / largest[i], 0x1p-30F));
  }
}

// The root mean square of each row's scales, where a tile counts by its error. It and to_shares
// round up what would underflow.
MOEQ_VECTORIZED StripSums mean_scales(std::span<const StripSums> shares, const StripSums& largest,
                                      const Norms& errors) {
  StripSums means{};
  for (std::size_t tile = 0; tile < shares.size(); ++tile) {
    if (errors.of_tiles[tile] == 0) continue;
    const float weight = square(std::max(errors.of_tiles[tile] / errors.of_row, 0x1p-30F));
    for (int i = 0; i < kTileRows; ++i) means[i] += weight * shares[tile][i];
  }
  for (int i = 0; i < kTileRows; ++i) means[i] = largest[i] * std::sqrt(means[i]);
  return means;
}

}  // namespace

ErrorCheck::ErrorCheck(const MatrixLayout& matrix, const std::byte* block, Role role,
                       const ExpertFunction& function)
    : matrix_(matrix), block_(block), role_(role), function_(function) {
  const float code_size = code_size_of(matrix, block);
  error_gain_ = code_size / slack_of(matrix.scheme, role);
  norm_gain_ = role == Role::Down ? code_size * (kOutputLimit / kMostMagnification) : 0;
}

void ErrorCheck::start_strip(int64_t row_tile, const StripSums& largest_scales) {
  first_tile_ = block_ + matrix_.tile_offset(row_tile, 0);
  largest_of_row_ = &largest_scales;
  if (role_ != Role::GateAndUp) norm_ = norm_of(largest_scales);
  shares_.clear();
  if (role_ != Role::OtherFunction || !function_.has_biases) return;
  biases_ = {};
  const int64_t first = row_tile * kTilePairs;
  for (const Projection factor : {kGate, kUp}) {
    std::copy_n(at_byte<float>(block_, 0) + (factor * matrix_.rows) + first,
                std::min<int64_t>(kTilePairs, matrix_.rows - first),
                &biases_[std::size_t{factor} * kTilePairs]);
  }
}

float ErrorCheck::level_of(const Norms& errors, const Norms& norms) const {
  return std::max(errors.of_row * error_gain_, norms.of_row * norm_gain_);
}

// As if each row had its largest scale throughout.
std::uint64_t ErrorCheck::doubtful(const StripSums* sums, std::span<const float> levels) const {
  return failures_with(sums, levels, *largest_of_row_, norm_);
}

std::uint64_t ErrorCheck::too_coarse(const StripSums* sums, std::span<const Norms> errors) {
  return failures(sums, errors, error_gain_);
}

std::uint64_t ErrorCheck::magnifying(const StripSums* sums, std::span<const Norms> norms) {
  return failures(sums, norms, norm_gain_);
}

std::uint64_t ErrorCheck::failures(const StripSums* sums, std::span<const Norms> errors,
                                   float gain) {
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < errors.size(); ++i) {
    const std::array error = {errors[i].of_row * gain};
    if (doubtful(sums + i, error) == 0) continue;
    if (shares_.empty()) find_shares();
    const StripSums means = mean_scales(shares_, *largest_of_row_, errors[i]);
    bits |= failures_with(sums + i, error, means, norm_of(means)) << i;
  }
  return bits;
}

std::uint64_t ErrorCheck::failures_with(const StripSums* sums, std::span<const float> errors,
                                        const StripSums& scales, float norm_of_scales) const {
  if (role_ != Role::OtherFunction) return failures_of(role_, sums, errors, scales, norm_of_scales);
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < errors.size(); ++i) {
    if (!function_passes(function_, sums[i], biases_, scales, errors[i]))
      bits |= std::uint64_t{1} << i;
  }
  return bits;
}

void ErrorCheck::find_shares() {
  shares_.resize(matrix_.column_tiles);
  for (int64_t tile = 0; tile < matrix_.column_tiles; ++tile) {
#ifdef __x86_64__
    shares_[tile] = typical_scales_avx2(matrix_, first_tile_ + (tile * matrix_.tile_bytes));
#endif
    to_shares(shares_[tile], *largest_of_row_);
  }
}

}  // namespace moeq::cpu
