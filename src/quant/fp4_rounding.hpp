#pragma once

#include "quant/quantized_matrix.hpp"

namespace moeq {

// `source`, which is unquantized, as MXFP4 or NVFP4. Each group gets the scale with the least
// squared error among those near its range.
MatrixSource rounded_to_fp4(MatrixSource source, const Scheme& scheme);

}  // namespace moeq
