#pragma once

#include <optional>

#include "checkpoint/mix_quant.hpp"
#include "checkpoint/pattern.hpp"
#include "quant/compensation.hpp"
#include "quant/recipe.hpp"

namespace moeq {

// Rounding by the experts' inputs on some text. Whoever can run the model provides it.
struct Calibration {
  // (layer, expert, the float gate, up and down, what each becomes or null if it is ignored). It is
  // called once for every expert, in order, and rounds every block of those matrices. For an
  // expert that an interrupted run has rounded, the last list is empty.
  std::function<void(int, int, const std::vector<MatrixSource>&,
                     const std::vector<CompensatedMatrix*>&)>
      round_expert;
  bool static_scales = false;  // mix_quant settings can ask for them too.
  std::string inputs;  // Differs for another text, so that no run goes on from the wrong one.
};

// A Quantization with its defaults filled in, and checked.
struct Quantizer {
  // `declared` are the checkpoint's own settings. They count if the request has no scheme or
  // config.
  explicit Quantizer(const Quantization& request,
                     const std::optional<MixQuant>& declared = std::nullopt);

  void prepare_for(const Calibration& calibration);
  void require_dynamic_scales() const;

  // A full name also stands for all modules within it. A pattern is tried on modules alone, or else
  // one such as "re:(?!.*experts)" would match every module's root.
  [[nodiscard]] bool ignores(const std::string& module) const;
  [[nodiscard]] std::vector<std::string> unmatched_patterns(
      const std::set<std::string>& modules) const;

  // Static activation scales are 1 here, which is enough to plan with.
  [[nodiscard]] MatrixSource quantize_expert(MatrixSource source, bool is_down) const;

  void set_rounding(Rounding rounding);
  // Keeps a search to the scales and codes that a format holds.
  void narrow_search(Rounding rounding);

  Recipe experts;
  std::optional<Recipe> dense;
  PatternSet ignore;
  std::optional<MixQuant> settings;
  // What the user left to us may be chosen to fit the target format.
  bool hadamard_is_given;
  bool rounding_is_given;
  bool dense_is_given;
};

}  // namespace moeq
