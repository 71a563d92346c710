#include "quant/recipe.hpp"

#include <algorithm>
#include <array>
#include <cctype>

#include "core/error.hpp"
#include "quant/hadamard.hpp"
#include "quant/matrix_views.hpp"

namespace moeq {
namespace {

constexpr auto kInt4 = WeightType::Int4;
constexpr auto kFp8 = WeightType::Fp8;
constexpr auto kAInt8 = ActivationType::Int8;
constexpr auto kAFp8 = ActivationType::Fp8;

// clang-format off
constexpr std::array<std::pair<const char*, Recipe>, 10> kRecipes = {{
    {"w4afp8", {.scheme = {.weights = kInt4, .group_size = 128, .activations = kAFp8},
                .hadamard_block = 0}},
    {"w8a8", {.scheme = {.weights = WeightType::Int8, .activations = kAInt8}, .hadamard_block = 0}},
    {"w4a16", {{.weights = kInt4, .group_size = 128}}},
    {"w4a16-asym", {{.weights = kInt4, .group_size = 128, .zero_points = true}}},
    {"w4a8", {{.weights = kInt4, .group_size = 128, .activations = kAInt8}}},
    {"w4a8-fine", {.scheme = {.weights = kInt4, .group_size = kTwoLevelGroup,
                              .scale_type = DType::Int8, .activations = kAInt8},
                   .hadamard_block = 0, .rotates_all = true}},
    {"fp8-block", {{.weights = kFp8, .group_size = 128, .group_rows = 128, .activations = kAFp8,
                    .scaling = ActivationScaling::PerGroup}}},
    {"fp8-channel", {{.weights = kFp8, .activations = kAFp8}}},
    {"mxfp4", {{.weights = WeightType::Fp4, .group_size = 32, .scale_type = DType::UInt8}}},
    {"nvfp4", {{.weights = WeightType::Fp4, .group_size = 16, .scale_type = DType::Float8}}},
}};

// FastDeploy's and LLM Compressor's.
constexpr std::array<std::pair<const char*, const char*>, 5> kOtherNames = {{
    {"block-wise-fp8", "fp8-block"}, {"fp8-dynamic", "fp8-channel"}, {"int8", "w8a8"},
    {"mxfp4a16", "mxfp4"}, {"nvfp4a16", "nvfp4"},
}};
// clang-format on

Recipe unrotated(std::string key, const std::string& name) {
  for (const auto& [other, own] : kOtherNames) {
    if (key == other) key = own;
  }
  std::string names;
  for (const auto& [known, recipe] : kRecipes) {
    if (key == known) return recipe;
    for (const int size : {16, 32, 64, 128}) {
      if (recipe.scheme.weights != kInt4 || recipe.scheme.has_two_levels() ||
          key != concat(known, "-g", size))
        continue;
      Recipe grouped = recipe;
      grouped.scheme.group_size = size;
      return grouped;
    }
    names += concat(names.empty() ? "" : ", ", known);
  }
  fail("found the scheme '", name, "', expected one of ", names,
       key == "best" ? "; best is for all experts of `moeq quantize`" : "");
}

}  // namespace

Recipe Recipe::named(const std::string& name) {
  constexpr std::string_view kRotated = "-rot";
  std::string key = lower_case(name);
  std::ranges::replace(key, '_', '-');
  if (!key.ends_with(kRotated)) return unrotated(key, name);
  Recipe recipe = unrotated(key.substr(0, key.size() - kRotated.size()), name);
  recipe.hadamard_block = 0;
  recipe.rotates_all = true;
  return recipe;
}

Scheme Recipe::scheme_for(const MatrixSource& source, bool is_down) const {
  Scheme target = scheme;
  if (is_down) {
    target.hadamard_block =
        hadamard_block == 0 ? default_hadamard_block(source.columns) : hadamard_block;
  } else if (rotates_all) {
    target.hadamard_block = default_hadamard_block(source.columns);
  }
  if (scheme.weights == WeightType::Fp4 || scheme.has_two_levels()) return target;
  // Our own scales are bf16, LLM Compressor's have the dtype of the model, and FastDeploy's are
  // fp32.
  if (rounding != Rounding::Search) target.scale_type = source.scheme.unquantized_dtype();
  if (rounding == Rounding::FastDeploy || rounding == Rounding::SearchSymmetric)
    target.scale_type = DType::Float32;
  return target;
}

MatrixSource Recipe::apply(MatrixSource source, bool is_down) const {
  source = as_floats(std::move(source));
  const Scheme target = scheme_for(source, is_down);
  return quantized(std::move(source), target, rounding);
}

}  // namespace moeq
