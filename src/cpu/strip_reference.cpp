#include <vector>

#include "core/tensor.hpp"
#include "cpu/strip.hpp"
#include "layout/pack.hpp"

namespace moeq::cpu {
namespace {

double dot(std::span<const float> weights, const float* inputs) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t i = 0; i < weights.size(); ++i) sum += double{weights[i]} * inputs[i];
  return sum;
}

}  // namespace

void multiply_reference(const Strip& strip) {
  const int64_t outputs = strip.matrix.outputs_per_tile();
  const int64_t first = strip.row_tile * outputs;
  int64_t first_sum = 0;
  for (const MatrixSource& source : unpack_matrix(strip.matrix, strip.block, "")) {
    const QuantizedRows band = source.read(first, std::min(outputs, source.rows - first));
    std::vector<float> weights(source.columns);
    for (int64_t row = 0; row < band.rows; ++row) {
      band.dequantize(row, source.group_of_input, weights);
      for (std::size_t i = 0; i < strip.inputs.size(); ++i) {
        strip.sums[i][first_sum + row] +=
            static_cast<float>(dot(weights, at_byte<float>(strip.inputs[i], 0)));
      }
    }
    first_sum += outputs;
  }
}

}  // namespace moeq::cpu
