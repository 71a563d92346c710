// Choosing scales and codes for weights.
#pragma once

#include <cstdint>

#include "quant/quantized_matrix.hpp"

namespace moeq {

enum class Rounding : std::uint8_t {
  // Int4 scales are searched for the least squared error, and take the sign that gives the code -8
  // to the group's largest weight. Eight-bit types take the plain range.
  Search,
  // The same search over positive scales, for formats whose readers mishandle negative ones.
  SearchPositive,
  // Likewise, and over the codes from -7 to 7, which are all that FastDeploy holds.
  SearchSymmetric,
  // LLM Compressor's round-to-nearest, bit for bit: the scale is the largest magnitude over 7.5,
  // 127.5 or 448, and both it and each quotient are rounded to the dtype of the weights.
  MinMax,
  // FastDeploy's, bit for bit: int4 codes from -7 to 7, and fp32 scales.
  FastDeploy,
};

constexpr bool is_searched(Rounding rounding) {
  return rounding != Rounding::MinMax && rounding != Rounding::FastDeploy;
}

constexpr int lowest_int4_code(Rounding rounding) {
  return rounding == Rounding::SearchSymmetric || rounding == Rounding::FastDeploy ? -7 : -8;
}

// `source`, which is unquantized, rotated and quantized band by band as it is read.
MatrixSource quantized(MatrixSource source, const Scheme& scheme, Rounding rounding);

}  // namespace moeq
