// Bringing a layer's blocks into memory, on the CPU or on a GPU.
#pragma once

#include <vector>

#include "convert/model.hpp"
#include "layout/layer_layout.hpp"
#include "quant/matrix_views.hpp"

namespace moeq {

// Some outputs of a linear module.
struct LinearRows {
  std::string module;
  IndexRange rows;
};

// A layer that is checked and laid out, but not read yet. What it came from must outlive it.
class LayerSource {
 public:
  using Opener = std::function<StoredBlock(int)>;

  static LayerSource experts(const Model& model, int layer);
  static LayerSource linear(const Model& model, const std::string& module);
  // These rows one below the other, with these of their inputs.
  static LayerSource linear_parts(const Model& model, const std::vector<LinearRows>& parts,
                                  IndexRange columns);
  // An equal part of each module's rows, one below the other, or of their columns.
  static LayerSource linear_shard(const Model& model, const std::vector<std::string>& modules,
                                  Shard shard, Split split);
  // gate_up is [E, 2I, H] with the gate rows first, and down [E, H, I], on any device.
  static LayerSource quantizing(const TensorView& gate_up, const TensorView& down,
                                const Quantization& quantization);
  static LayerSource quantizing_linear(TensorView weight, const std::string& scheme);

  [[nodiscard]] const LayerLayout& layout() const { return layout_; }

  // One rank's hidden units of every expert. It may have none.
  [[nodiscard]] std::optional<LayerSource> shard(int rank, int ranks) const;
  // The experts, and after them the SwiGLU MLP `module`, cut into experts of their size. None if
  // the checkpoint has no such matrices, or the experts have another function.
  [[nodiscard]] std::optional<LayerSource> with_shared(const Model& model,
                                                       const std::string& module) const;
  // These experts, in this order. One may come several times.
  [[nodiscard]] LayerSource subset(const std::vector<int>& experts) const;

  // Fills layout().bytes() of uint8. On a GPU it is done when this returns.
  void read_into(const TensorView& target) const;

  // Reads these experts alone, each to its offset in the uint8 target. An expert of -1 is skipped.
  void read_experts(const std::vector<int>& experts, const std::vector<int64_t>& offsets,
                    const TensorView& target) const;

  // Tells the weights of two checkpoints apart without reading them all: by the checksums that the
  // file records, and else by samples of every tensor. Only for the experts of a checkpoint.
  [[nodiscard]] std::uint32_t fingerprint() const;

 private:
  LayerSource(int count, Opener open, const TensorStore* store = nullptr);
  LayerSource(LayerLayout layout, Opener open, const TensorStore* store);

  Opener open_;
  LayerLayout layout_;
  const TensorStore* store_;
};

}  // namespace moeq
