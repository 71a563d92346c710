#include "quant/recipe.hpp"

#include <algorithm>
#include <cctype>

#include "core/error.hpp"
#include "quant/hadamard.hpp"

namespace moeq {

Recipe Recipe::named(const std::string& name) {
  std::string key = name;
  std::ranges::transform(key, key.begin(),
                         [](unsigned char c) { return c == '_' ? '-' : std::tolower(c); });
  if (key == "w4afp8") {
    return {.scheme = {.weights = WeightType::Int4,
                       .group_size = 128,
                       .activations = ActivationType::Fp8},
            .hadamard_block = 0};
  }
  if (key == "w8a8") return {{.weights = WeightType::Int8, .activations = ActivationType::Int8}};
  if (key == "w4a16") return {{.weights = WeightType::Int4, .group_size = 128}};
  if (key == "fp8-block" || key == "block-wise-fp8") {
    return {{.weights = WeightType::Fp8,
             .group_size = 128,
             .group_rows = 128,
             .activations = ActivationType::Fp8,
             .scaling = ActivationScaling::PerGroup}};
  }
  fail("found the scheme '", name, "', expected w4afp8, w8a8, w4a16 or fp8-block");
}

MatrixSource Recipe::apply(MatrixSource source, bool is_down) const {
  Scheme target = scheme;
  if (is_down) {
    target.hadamard_block =
        hadamard_block == 0 ? default_hadamard_block(source.columns) : hadamard_block;
  }
  // Moeq's own scales are bf16. Other tools read and write them in the dtype of the model.
  if (rounding != Rounding::Search) target.scale_type = source.scheme.unquantized_dtype();
  return quantized(std::move(source), target, rounding);
}

}  // namespace moeq
