// How a model is to be quantized, as far as a format has a say in that.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "quant/recipe.hpp"

namespace moeq {

// What a format's own settings ask for, where the request itself does not say otherwise.
struct RecipeDefaults {
  int hadamard_block = 1;
  std::string dense;  // A scheme's name, or empty.
  Rounding rounding = Rounding::Search;
  // Why the settings rule out such activation scales; empty if they do not.
  std::string refusal_of_static_scales;
  std::string refusal_of_dynamic_scales;
};

struct Recipes {
  // The usual one, and the exceptions.
  [[nodiscard]] std::vector<Recipe*> of_experts() {
    std::vector all = {&experts};
    for (Recipe& recipe : exceptions) all.push_back(&recipe);
    return all;
  }

  [[nodiscard]] std::vector<Recipe*> all() {
    std::vector recipes = of_experts();
    if (dense) recipes.push_back(&*dense);
    return recipes;
  }

  void set_rounding(Rounding rounding) {
    for (Recipe* recipe : all()) recipe->rounding = rounding;
  }

  // Keeps a search to the scales and codes that a format holds.
  void narrow_search(Rounding rounding) {
    for (Recipe* recipe : all()) {
      if (recipe->rounding == Rounding::Search) recipe->rounding = rounding;
    }
  }

  void set_hadamard_block(int block) {
    for (Recipe* recipe : of_experts()) recipe->hadamard_block = block;
  }

  Recipe experts;
  std::vector<Recipe> exceptions;
  std::optional<Recipe> dense;
  // What the user left to us may be chosen to fit the target format.
  bool hadamard_is_given = false;
  bool rounding_is_given = false;
  bool dense_is_given = false;
};

}  // namespace moeq
