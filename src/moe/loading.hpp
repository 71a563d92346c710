// Bringing a layer's blocks into memory, on the CPU or on a GPU.
#pragma once

#include <vector>

#include "checkpoint/model.hpp"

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

  // The same for layout().in_slots(), and reads these experts alone. A slot of -1 stays as it is.
  void read_into_slots(const std::vector<int>& experts, const TensorView& target) const;

  // Tells the weights of two checkpoints apart without reading them all: by the checksums that the
  // file records, and else by samples of every tensor. Only for the experts of a checkpoint.
  [[nodiscard]] std::uint32_t fingerprint() const;

 private:
  LayerSource(int count, Opener open, const TensorStore* store = nullptr);

  // Expert experts[i] goes to entry i of the target's layout.
  void read(const std::vector<int>& experts, const LayerLayout& layout,
            const TensorView& target) const;

  Opener open_;
  LayerLayout layout_;
  const TensorStore* store_;
};

}  // namespace moeq
