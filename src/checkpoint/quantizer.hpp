#pragma once

#include <optional>

#include "checkpoint/mix_quant.hpp"
#include "checkpoint/pattern.hpp"
#include "quant/calibration.hpp"
#include "quant/recipe.hpp"

namespace moeq {

// A Quantization with its defaults filled in, and checked.
struct Quantizer {
  // `declared` are the checkpoint's own settings. They count if the request has no scheme or
  // config.
  explicit Quantizer(const Quantization& request,
                     const std::optional<MixQuant>& declared = std::nullopt);

  // Gives the experts static activation scales. They are 1 until `calibration` is filled.
  void use_static_scales();
  void require_dynamic_scales() const;

  [[nodiscard]] MatrixSource quantize_expert(MatrixSource source, int layer, int expert,
                                             bool is_down) const;

  void set_rounding(Rounding rounding);

  Recipe experts;
  std::optional<Recipe> dense;
  PatternSet ignore;
  std::optional<MixQuant> settings;
  Calibration calibration;
  // What the user left to us may be chosen to fit the target format.
  bool hadamard_is_given;
  bool rounding_is_given;
  bool dense_is_given;
};

}  // namespace moeq
