// What a family adds to the order of a call's kernels: how to launch its matrix products.
#pragma once

#include <span>

#include "cuda/common/kernel_family.hpp"
#include "cuda/common/product.hpp"

namespace moeq::cuda {

class ProductLauncher {
 public:
  ProductLauncher(const Call& call, const Gpu& gpu)
      : problem{call.layout, call.batch.tokens, call.batch.top_k, gpu},
        stream(static_cast<cudaStream_t>(call.stream)) {}
  ProductLauncher(const ProductLauncher&) = delete;
  ProductLauncher& operator=(const ProductLauncher&) = delete;
  virtual ~ProductLauncher() = default;

  // `gemm` counts the matrices of all kinds.
  virtual void launch_sorted(std::size_t gemm, const MatrixLayout& matrix,
                             const SortedProduct& product) const = 0;

  // With the matrix of this index, and one product for each kind.
  virtual void launch_direct(std::size_t index, std::span<const DirectProduct> products) const = 0;

  Problem problem;
  cudaStream_t stream;
};

inline bool is_aligned(const void* memory) {
  return reinterpret_cast<std::uintptr_t>(memory) % 16 == 0;
}

// `is_direct` has no effect if x is fp32, fp16 and rotated, or not aligned to 16 bytes.
void launch_layer(const Call& call, const ProductLauncher& products, OperandOf operand_of,
                  int tile_tokens, bool is_direct);

}  // namespace moeq::cuda
