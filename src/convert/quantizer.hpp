#pragma once

#include <optional>

#include "formats/common/folder.hpp"
#include "formats/common/recipes.hpp"
#include "layout/pack.hpp"
#include "model/pattern.hpp"
#include "quant/recipe.hpp"

namespace moeq {

// Rounding by the experts' inputs on some text. Whoever drives the writer does it.
struct Calibration {
  bool static_scales = false;  // A format's settings can ask for them too.
  std::string inputs;  // Differs for another text, so that no run goes on from the wrong one.
};

// A Quantization with its defaults filled in, and checked.
struct Quantizer : Recipes {
  // The settings of the checkpoint in `folder` may give defaults too.
  explicit Quantizer(const Quantization& request, const Folder* folder = nullptr);

  void prepare_for(const Calibration& calibration);
  void require_dynamic_scales() const;

  // A full name also stands for all modules within it. A pattern is tried on modules alone, or else
  // one such as "re:(?!.*experts)" would match every module's root.
  [[nodiscard]] bool ignores(const std::string& module) const;
  [[nodiscard]] std::vector<std::string> unmatched_patterns(
      const std::set<std::string>& modules) const;

  // For a projection of an expert, under each of its names. Null if it is ignored.
  [[nodiscard]] const Recipe* recipe_for(const std::vector<std::string>& names) const;
  [[nodiscard]] std::vector<std::string> unmatched_exceptions(
      const std::set<std::string>& of_experts) const;

  PatternSet ignore;
  std::optional<RecipeDefaults> defaults;

 private:
  void set_group_size(int size);

  std::vector<PatternSet> excepted_;  // For each of the exceptions.
};

// A projection without a recipe stays as it is. Static activation scales are 1 here, which is
// enough to plan with.
BlockSource quantize_expert(BlockSource matrices, std::array<const Recipe*, 3> recipes);

}  // namespace moeq
