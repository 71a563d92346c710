// A layer of experts, or a dense matrix, over blocks that someone else owns.
#pragma once

#include <limits>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "core/batch.hpp"
#include "cpu/layer.hpp"
#include "cuda/common/kernel_family.hpp"

namespace moeq {

// A dense layer has no ids, weights or addresses.
struct CallArguments {
  TensorView x;
  std::optional<TensorView> topk_ids;
  std::optional<TensorView> topk_weights;
  TensorView y;
  TensorView blocks;
  std::optional<TensorView> addresses;  // int64 [experts, 2]: the layout's, or a rank's own.
  void* workspace = nullptr;            // On a GPU.
  int64_t workspace_bytes = 0;
  void* stream = nullptr;
  cpu::Kernels cpu_kernels = cpu::best_kernels();
  bool without_terms = false;  // See cpu::run_layer.
  int stage_limit = std::numeric_limits<int>::max();
};

// Safe to use from many threads.
class Layer {
 public:
  explicit Layer(LayerLayout layout) : layout_(std::move(layout)) {}

  [[nodiscard]] const LayerLayout& layout() const { return layout_; }
  [[nodiscard]] int64_t workspace_bytes(int64_t tokens, int64_t top_k, DType dtype,
                                        int device) const;

  // Checks the tensors. The batch tells how large a workspace the call needs.
  [[nodiscard]] Batch check(const CallArguments& arguments) const;
  // Runs what `check` made of these arguments, on the device of the blocks.
  void run(const Batch& batch, const CallArguments& arguments) const;

  [[nodiscard]] std::shared_ptr<const cuda::Schedule> schedule(int64_t tokens, int top_k,
                                                               int device) const;

 private:
  LayerLayout layout_;
  mutable std::mutex mutex_;
  mutable std::map<std::tuple<int64_t, int, int>, std::shared_ptr<const cuda::Schedule>> schedules_;
};

}  // namespace moeq
