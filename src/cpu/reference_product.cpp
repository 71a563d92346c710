#include <vector>

#include "cpu/product.hpp"
#include "layout/pack.hpp"
#include "quant/activations.hpp"

namespace moeq::cpu {
namespace {

double dot(std::span<const float> weights, const float* inputs) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t i = 0; i < weights.size(); ++i) sum += double{weights[i]} * inputs[i];
  return sum;
}

class ReferenceProduct final : public Product {
 public:
  explicit ReferenceProduct(const ProductArgs& args)
      : sources_(unpack_matrix(args.matrix, args.block, "")),
        outputs_per_tile_(args.matrix.outputs_per_tile()),
        rows_(args.rows),
        inputs_(args.rows * args.matrix.columns) {}

  void set_input(int64_t row, std::span<float> values) override {
    simulate_input(values, sources_.front().scheme, sources_.front().input_scale);
    std::ranges::copy(values, &inputs_[row * values.size()]);
  }

  void multiply(int64_t row_tile, float* sums) const override {
    const int64_t first = row_tile * outputs_per_tile_;
    for (const MatrixSource& source : sources_) {
      const QuantizedRows band =
          source.read(first, std::min(outputs_per_tile_, source.rows - first));
      std::vector<float> weights(source.columns);
      for (int64_t output = 0; output < band.rows; ++output) {
        band.dequantize(output, source.group_of_input, weights);
        for (int64_t row = 0; row < rows_; ++row) {
          sums[(row * kTileRows) + output] =
              static_cast<float>(dot(weights, &inputs_[row * source.columns]));
        }
      }
      sums += outputs_per_tile_;
    }
  }

 private:
  std::vector<MatrixSource> sources_;
  int64_t outputs_per_tile_;
  int64_t rows_;
  std::vector<float> inputs_;
};

}  // namespace

std::unique_ptr<Product> reference_product(const ProductArgs& args) {
  return std::make_unique<ReferenceProduct>(args);
}

}  // namespace moeq::cpu
