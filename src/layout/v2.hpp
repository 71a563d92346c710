// Version 2 of the packed format: version 1, FP4 weights, and fp16 scales that stay narrow.
#pragma once

#include "layout/layout.hpp"

namespace moeq::v2 {

inline constexpr int kVersion = 2;

MatrixLayout lay_out(const Scheme& scheme, int64_t rows, int64_t columns, bool gated);

}  // namespace moeq::v2
