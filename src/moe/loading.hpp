// Bringing a layer's blocks into memory, on the CPU or on a GPU.
#pragma once

#include <vector>

#include "convert/model.hpp"
#include "layout/layer_layout.hpp"

namespace moeq {

// A layer that is checked and laid out, but not read yet. What it came from must outlive it.
class LayerSource {
 public:
  using Opener = std::function<StoredBlock(int)>;

  static LayerSource experts(const Model& model, int layer);
  static LayerSource linear(const Model& model, const std::string& module);
  // gate_up is [E, 2I, H] with the gate rows first, and down [E, H, I], on any device.
  static LayerSource quantizing(const TensorView& gate_up, const TensorView& down,
                                const Quantization& quantization);
  static LayerSource quantizing_linear(TensorView weight, const std::string& scheme);

  [[nodiscard]] const LayerLayout& layout() const { return layout_; }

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

  Opener open_;
  LayerLayout layout_;
  const TensorStore* store_;
};

}  // namespace moeq
