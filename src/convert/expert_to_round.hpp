#pragma once

#include <array>
#include <memory>

#include "convert/model.hpp"
#include "quant/compensation.hpp"

namespace moeq {

// An expert's turn in calibration. Whoever can run the model rounds every panel of its matrices.
struct ExpertToRound {
  // One that an interrupted run has written still has its turn, since later layers need its output.
  ExpertToRound(const Model& model, int layer, int expert, bool is_written);

  [[nodiscard]] BlockSource result() const;

  int layer;
  int expert;
  bool has_gate;
  bool is_quantized = false;
  BlockSource stored;
  BlockSource floats;
  // What gate, up and down become. Null for what is ignored or written.
  std::array<std::unique_ptr<CompensatedMatrix>, kProjections.size()> matrices;
};

}  // namespace moeq
