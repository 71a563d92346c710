#include "cpu/error_check.hpp"

#include <algorithm>
#include <cfloat>

#include "core/cpu_features.hpp"
#include "core/float_formats.hpp"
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
  return role == Role::GateAndUp ? 2 : 1.5F;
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
  const bool is_int4 = matrix.scheme.weights == WeightType::Int4;
  const NibbleEncoding encoding = matrix.nibbles;
  int squares = 0;
  for (int i = 0; i < kBytes; ++i) {
    const int code = is_int4 ? decode_nibble(tile[i] & 15, encoding) : tile[i];
    squares += code * code;
  }
  int offsets = 0;
  for (int row = 0; row < kTileRows && matrix.scheme.zero_points; ++row) {
    const int zero_point = tile[matrix.zero_points_offset + row];
    offsets += zero_point * zero_point;
  }
  // Zero points count thrice, since some rows have far more than the mean.
  const int mean_square = std::max(squares, 3 * offsets * (kBytes / kTileRows)) / kBytes;
  return std::max(std::sqrt(static_cast<float>(mean_square)), is_int4 ? 3.0F : 35.0F);
}

MOEQ_VECTORIZED void read_scales(const MatrixLayout& matrix, const std::byte* tile,
                                 StripSums& __restrict rows) {
  const auto separate = [&](const auto* pairs, int shift) {
    for (int pair = 0; pair < kTilePairs; ++pair) {
      rows[pair] = std::bit_cast<float>(std::uint32_t{pairs[2 * pair]} << shift);
      rows[kTilePairs + pair] = std::bit_cast<float>(std::uint32_t{pairs[(2 * pair) + 1]} << shift);
    }
  };
  if (matrix.stored_scale_type == DType::BFloat16) {
    separate(at_byte<std::uint16_t>(tile, matrix.scales_offset), 16);
  } else {
    separate(at_byte<std::uint32_t>(tile, matrix.scales_offset), 0);
  }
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

ErrorCheck::ErrorCheck(const MatrixLayout& matrix, const std::byte* block, Role role)
    : matrix_(matrix), block_(block), role_(role) {
  const float code_size = code_size_of(matrix, block);
  error_gain_ = code_size / slack_of(matrix.scheme, role);
  norm_gain_ = role == Role::Down ? code_size * (kOutputLimit / kMostMagnification) : 0;
}

void ErrorCheck::start_strip(int64_t row_tile, const StripSums& largest_scales) {
  first_tile_ = block_ + matrix_.tile_offset(row_tile, 0);
  largest_of_row_ = &largest_scales;
  if (role_ != Role::GateAndUp) norm_ = norm_of(largest_scales);
  shares_.clear();
}

float ErrorCheck::level_of(const Norms& errors, const Norms& norms) const {
  return std::max(errors.of_row * error_gain_, norms.of_row * norm_gain_);
}

// As if each row had its largest scale throughout.
std::uint64_t ErrorCheck::doubtful(const StripSums* sums, std::span<const float> levels) const {
  return failures_of(role_, sums, levels, *largest_of_row_, norm_);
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
    bits |= failures_of(role_, sums + i, error, means, norm_of(means)) << i;
  }
  return bits;
}

void ErrorCheck::find_shares() {
  shares_.resize(matrix_.column_tiles);
  for (int64_t tile = 0; tile < matrix_.column_tiles; ++tile) {
    read_scales(matrix_, first_tile_ + (tile * matrix_.tile_bytes), shares_[tile]);
    to_shares(shares_[tile], *largest_of_row_);
  }
}

}  // namespace moeq::cpu
