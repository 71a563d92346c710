// The same weights without negative scales, which the kernels of other programs do not expect.
#pragma once

#include "quant/quantized_matrix.hpp"

namespace moeq {

// Whether it is int4 without zero points, and has a negative scale in its first band. A rounding
// that uses the scale's sign does so everywhere, and gives each such group the code -8.
bool needs_zero_points(const MatrixSource& matrix);

// Negates each negative scale, and mirrors its codes. The lowest integer code has no mirror image
// about zero, so reading one is refused unless the matrix has zero points or `add_zero_points`.
MatrixSource with_positive_scales(MatrixSource matrix, bool add_zero_points);

}  // namespace moeq
