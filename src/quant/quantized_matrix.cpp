#include "quant/quantized_matrix.hpp"

#include <algorithm>
#include <cstring>

#include "core/cpu_features.hpp"
#include "core/error.hpp"
#include "core/float_formats.hpp"
#include "core/parallel.hpp"
#include "core/tensor.hpp"

namespace moeq {
namespace {

// Whether any element has all the bits of `mask`.
template <class Bits>
bool any_has(std::span<const std::uint8_t> bytes, Bits mask) {
  Bits found = 0;
  for (std::size_t i = 0; i < bytes.size(); i += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, &bytes[i], sizeof(Bits));
    found |= static_cast<Bits>((bits & mask) == mask);
  }
  return found != 0;
}

MOEQ_VECTORIZED bool all_finite(WeightType type, std::span<const std::uint8_t> codes) {
  const WeightTraits traits = traits_of(type);
  if (traits.not_finite == 0) return true;
  if (traits.plain_bytes() == 1) return !any_has<std::uint8_t>(codes, traits.not_finite);
  if (traits.plain_bytes() == 2) return !any_has<std::uint16_t>(codes, traits.not_finite);
  return !any_has<std::uint32_t>(codes, traits.not_finite);
}

}  // namespace

QuantizedRows::QuantizedRows(const Scheme& scheme, int64_t rows, int64_t columns)
    : scheme(scheme), rows(rows), columns(columns), groups(scheme.groups(columns)) {
  codes.resize(rows * row_bytes());
  scales.resize(rows * groups);
  if (scheme.zero_points) zero_points.resize(rows * groups);
  if (scheme.has_tensor_scale() || scheme.has_two_levels()) tensor_scales.resize(rows);
}

int64_t QuantizedRows::row_bytes() const {
  return columns * traits_of(scheme.weights).plain_bytes();
}

MOEQ_VECTORIZED void QuantizedRows::dequantize(int64_t index,
                                               std::span<const std::int32_t> group_of_input,
                                               std::span<float> weights) const {
  const std::uint8_t* source = row(index);
  switch (scheme.weights) {
    case WeightType::BFloat16: return widen(source, DType::BFloat16, weights.first(columns));
    case WeightType::Float16: return widen(source, DType::Float16, weights.first(columns));
    case WeightType::Float32: return widen(source, DType::Float32, weights.first(columns));
    case WeightType::Fp4:
    case WeightType::Fp8:
    case WeightType::Int4:
    case WeightType::Int8: break;
  }
  const double tensor_scale = tensor_scales.empty() ? 1 : tensor_scales[index];
  const int64_t length = group_of_input.empty() ? scheme.group_length(columns) : 1;
  for (int64_t begin = 0; begin < columns; begin += length) {
    const int64_t group =
        (index * groups) + (group_of_input.empty() ? begin / length : group_of_input[begin]);
    const int64_t end = std::min(begin + length, columns);
    const auto scale = static_cast<float>(scales[group] * tensor_scale);
    if (scheme.weights == WeightType::Fp4) {
      for (int64_t k = begin; k < end; ++k) weights[k] = fp4_to_float(source[k]) * scale;
    } else if (scheme.weights == WeightType::Fp8) {
      for (int64_t k = begin; k < end; ++k) weights[k] = fp8_to_float(source[k]) * scale;
    } else {
      const int zero_point = zero_points.empty() ? 0 : zero_points[group];
      for (int64_t k = begin; k < end; ++k) {
        weights[k] = static_cast<float>(static_cast<std::int8_t>(source[k]) - zero_point) * scale;
      }
    }
  }
}

QuantizedRows MatrixSource::read_band(int64_t band) const {
  const int64_t first = band * kBandRows;
  QuantizedRows result = read(first, std::min(kBandRows, rows - first));
  for (int64_t row = 0; row < result.rows; ++row) {
    if (!all_finite(scheme.weights, std::span(result.row(row), result.row_bytes()))) {
      fail(name, ": found NaN or Inf in row ", first + row, ", expected finite weights");
    }
    const auto scales = std::span(result.scales).subspan(row * result.groups, result.groups);
    const double factor = result.tensor_scales.empty() ? 1 : result.tensor_scales[row];
    if (!std::ranges::all_of(scales, [&](double scale) {
          return std::isfinite(static_cast<float>(scale * factor));
        })) {
      fail(name, ": found NaN or Inf in the scales of row ", first + row, ", expected finite ones");
    }
  }
  return result;
}

void MatrixSource::dequantize(std::span<float> weights) const {
  if (std::ssize(weights) != rows * columns)
    fail(name, ": found room for ", weights.size(), " weights, expected ", rows * columns);
  parallel_for(bands(), [&](int64_t index) {
    const QuantizedRows band = read_band(index);
    for (int64_t row = 0; row < band.rows; ++row) {
      band.dequantize(row, group_of_input,
                      weights.subspan(((index * kBandRows) + row) * columns, columns));
    }
  });
}

MatrixSource float_matrix(std::string name, int64_t rows, int64_t columns, StoredFloats floats) {
  const Scheme scheme = in_context(name, [&] { return Scheme::unquantized(floats.dtype); });
  const auto read = [scheme, columns, read_bytes = floats.read](int64_t first, int64_t count) {
    QuantizedRows band(scheme, count, columns);
    read_bytes(first * band.row_bytes(), std::as_writable_bytes(std::span(band.codes)));
    return band;
  };
  return {.name = std::move(name),
          .scheme = scheme,
          .rows = rows,
          .columns = columns,
          .read = read,
          .floats = std::move(floats)};
}

}  // namespace moeq
