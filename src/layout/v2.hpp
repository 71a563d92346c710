// Version 2 of the packed format: version 1, FP4 weights, and fp16 scales that stay narrow.
#pragma once

#include "layout/layout.hpp"

namespace moeq::v2 {

inline constexpr int kVersion = 2;

// Those of all other schemes are as in version 1.
bool has_new_tiles(const Scheme& scheme);

MatrixLayout lay_out(const Scheme& scheme, int64_t rows, int64_t columns, bool gated);

}  // namespace moeq::v2
