#include "cpu/terms.hpp"

#include <algorithm>
#include <cfloat>

#include "core/cpu_features.hpp"
#include "core/float_formats.hpp"
#include "cpu/lane_sum.hpp"
#include "quant/activations.hpp"

namespace moeq::cpu {
namespace {

// A later term takes the tiles that have at least this share of the largest error.
constexpr float kShareToTake = 0.6F;

// Down may look less at the hidden values that outliers made large than at the others. So before
// SwiGLU, the error of a tile with outliers counts so much more.
constexpr float kOutlierPenalty = 32;

float power_of_two_above(float value) {
  return std::bit_cast<float>((magnitude_bits(value) + 0x7FFFFF) & 0x7F800000);
}

struct Taken {
  float error = 0;
  float norm = 0;
};

template <class Code, int kSums>
MOEQ_VECTORIZED Taken take_tile(const TermFormat& format, float* __restrict rest, bool is_first,
                                IntegerInput<Code, kSums>* __restrict term) {
  std::int32_t bits = 0;
  for (int i = 0; i < kTileColumns; ++i) bits = std::max(bits, magnitude_bits(rest[i]));
  const auto largest = std::bit_cast<float>(bits);
  if (!is_finite(largest) || largest < FLT_MIN) {
    *term = {.codes = {}, .sums = {}, .scale = is_finite(largest) ? 0 : NAN};
    return {};
  }
  const float finest = std::max(largest / 127, FLT_MIN);
  // A power of two leaves an exact rest, which runs out of bits.
  const float scale = is_first ? finest : power_of_two_above(finest);
  const float inverse = 1 / scale;
  std::array<float, kTileColumns> steps;  // NOLINT(*-member-init)
  const float few_steps = format.few_steps;
  int code_squares = 0;
  int small = 0;
  int zeros = 0;
  for (int i = 0; i < kTileColumns; ++i) {
    const float quotient = rest[i] * inverse;
    const float code = round_to_even(quotient);
    small += static_cast<int>(std::abs(quotient) < few_steps);
    zeros += static_cast<int>(rest[i] == 0);
    term->codes[i] = static_cast<Code>(static_cast<int>(code));
    code_squares += static_cast<int>(code * code);
    rest[i] -= code * scale;
    steps[i] = rest[i] * inverse;
  }
  term->add_up(format.type.groups);
  term->scale = scale;

  // The addend stands for a rest so small that its squares underflow.
  float squares = lane_sum<kTileColumns>([&](int i) { return steps[i] * steps[i]; }) + 0x1p-100F;
  // Errors that lean one way do not average out against weights that do. Beyond two standard
  // deviations that counts, and beyond four it is no chance, so other tiles will add to it.
  const float drift = lane_sum<kTileColumns>([&](int i) { return steps[i]; });
  const auto beyond = [&](float deviations) {
    return std::max((drift * drift) - (deviations * deviations * squares), 0.0F);
  };
  squares += beyond(2) + (beyond(4) * static_cast<float>(format.tiles));
  const bool has_outliers = 4 * (small - zeros) >= kTileColumns - zeros;
  return {scale * std::sqrt(squares) * (has_outliers ? kOutlierPenalty : 1),
          scale * std::sqrt(static_cast<float>(code_squares))};
}

void add_up(float* of_row, int64_t tiles) {
  double squares = 0;
  for (const double norm : std::span(of_row + 1, tiles)) squares += norm * norm;
  *of_row = static_cast<float>(std::sqrt(squares));
}

template <class Input>
void take_tiles(const TermFormat& format, std::span<float> rest, std::span<const float> before,
                Input* inputs) {
  auto* errors = at_byte<float>(inputs + format.tiles, 0);
  float* norms = errors + 1 + format.tiles;
  const float least = kShareToTake * largest_magnitude(before);
  for (int64_t tile = 0; tile < format.tiles; ++tile) {
    Taken taken;
    if (before.empty() || before[tile] >= least) {
      taken = take_tile(format, &rest[tile * kTileColumns], before.empty(), inputs + tile);
    } else {
      taken.error = before[tile];
      inputs[tile].scale = 0;
    }
    errors[1 + tile] = taken.error;
    norms[1 + tile] = taken.norm;
  }
  add_up(errors, format.tiles);
  add_up(norms, format.tiles);
}

}  // namespace

const std::byte* TermFormat::tile(const std::byte* term, int64_t index) const {
  const std::byte* input = term + (index * tile_bytes());
  const float scale =
      type.visit([&]<class Input>(Input*) { return at_byte<Input>(input, 0)->scale; });
  return scale == 0 ? nullptr : input;
}

void TermFormat::take(std::span<float> rest, const std::byte* previous, std::byte* term) const {
  const auto before = previous == nullptr ? std::span<const float>() : errors(previous).of_tiles;
  type.visit(
      [&]<class Input>(Input*) { take_tiles(*this, rest, before, at_byte<Input>(term, 0)); });
}

}  // namespace moeq::cpu
