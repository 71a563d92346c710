// A layer together with its blocks, as the public classes hold it.
#pragma once

#include "core/buffer.hpp"
#include "moe/layer.hpp"
#include "moe/loading.hpp"
#include "moeq/moeq.hpp"

namespace moeq {

class LoadedLayer {
 public:
  // An empty one reads nothing, and gives zeros.
  LoadedLayer(const LayerSource& source, const LoadOptions& options, bool is_empty = false);

  [[nodiscard]] const LayerLayout& layout() const { return layer_.layout(); }
  [[nodiscard]] int64_t workspace_bytes(int64_t tokens, int top_k, DType dtype) const;
  [[nodiscard]] TensorView block(int place) const;

  void run(const TensorView& x, const std::optional<TensorView>& topk_ids,
           const std::optional<TensorView>& topk_weights, const TensorView& y,
           const GpuContext& context) const;

 private:
  void write_zeros(const CallArguments& call) const;

  Layer layer_;
  bool is_empty_;
  cpu::Kernels kernels_ = cpu::best_kernels();
  Buffer own_blocks_;
  TensorView blocks_;
  Buffer table_;
};

}  // namespace moeq
