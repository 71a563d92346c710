// Version 1 of the packed format, as docs/packed-format.md has it. Released checkpoints depend on
// every line here, so a change is a new version.
#pragma once

#include "layout/layout.hpp"

namespace moeq::v1 {

inline constexpr int kVersion = 1;

MatrixLayout lay_out(const Scheme& scheme, int64_t rows, int64_t columns, bool gated);

}  // namespace moeq::v1
