#include "convert/quantizer.hpp"

#include "core/error.hpp"
#include "formats/table.hpp"
#include "quant/matrix_views.hpp"

namespace moeq {

Quantizer::Quantizer(const Quantization& request, const Folder* folder)
    : Recipes{.experts = Recipe::named(request.scheme.empty() ? "w4afp8" : request.scheme),
              .hadamard_is_given = request.hadamard_block.has_value(),
              .rounding_is_given = !request.rounding.empty(),
              .dense_is_given = !request.dense.empty()},
      ignore(request.ignore),
      defaults(find_recipe_defaults(request, folder)) {
  if (defaults) {
    experts.hadamard_block = defaults->hadamard_block;
    hadamard_is_given = true;
    if (!defaults->dense.empty()) dense = Recipe::named(defaults->dense);
    set_rounding(defaults->rounding);
  }
  if (dense_is_given) dense = Recipe::named(request.dense);
  if (request.hadamard_block) {
    experts.hadamard_block = *request.hadamard_block;
    if (experts.hadamard_block < 1) {
      fail("found a Hadamard block of ", experts.hadamard_block,
           ", expected a power of two; 1 means no rotation");
    }
  }
  if (request.group_size) set_group_size(*request.group_size);
  if (rounding_is_given) {
    constexpr std::array kRoundings = {Rounding::Search, Rounding::MinMax, Rounding::FastDeploy};
    set_rounding(kRoundings.at(choice_at({{"rounding", request.rounding}}, "rounding",
                                         {"search", "minmax", "fastdeploy"})));
  }
}

void Quantizer::set_group_size(int size) {
  const auto is_int4 = [](const Recipe& recipe) {
    return recipe.scheme.weights == WeightType::Int4;
  };
  if (!is_int4(experts) && !(dense && is_int4(*dense))) {
    fail("found a group size with ", experts.scheme.describe(), ", expected it with int4 weights");
  }
  if (size < 1) fail("found a group size of ", size, ", expected a positive one");
  for (Recipe* recipe : {&experts, dense ? &*dense : nullptr}) {
    if (recipe == nullptr || !is_int4(*recipe)) continue;
    recipe->scheme.group_size = size;
    recipe->scheme.require_runnable(kMaxColumns);
  }
}

bool Quantizer::ignores(const std::string& module) const {
  for (auto dot = module.find('.'); dot != module.npos; dot = module.find('.', dot + 1)) {
    if (ignore.has_name(module.substr(0, dot))) return true;
  }
  return ignore.find(module) != nullptr;
}

std::vector<std::string> Quantizer::unmatched_patterns(const std::set<std::string>& modules) const {
  std::vector<std::string> unmatched = ignore.unmatched(modules);
  std::erase_if(unmatched, [&](const std::string& text) {
    const auto child = modules.lower_bound(text + ".");
    return child != modules.end() && child->starts_with(text + ".");
  });
  return unmatched;
}

void Quantizer::prepare_for(const Calibration& calibration) {
  if (experts.scheme.weights == WeightType::Fp4) {
    fail("found the scheme ", experts.scheme.describe(),
         ", expected int4, int8 or FP8 weights for calibration");
  }
  // A format's own rounding serves only to give its very bytes, which calibration changes anyway.
  if (!rounding_is_given) experts.rounding = Rounding::Search;
  const RecipeDefaults asked = defaults.value_or(RecipeDefaults{});
  if (!calibration.static_scales && asked.refusal_of_dynamic_scales.empty()) return;
  if (!asked.refusal_of_static_scales.empty()) fail(asked.refusal_of_static_scales);
  if (experts.scheme.activations == ActivationType::Unquantized ||
      experts.scheme.scaling == ActivationScaling::PerGroup) {
    fail("found the scheme ", experts.scheme.describe(),
         ", expected one with a scale per token for a static one to replace");
  }
  experts.scheme.scaling = ActivationScaling::Static;
}

void Quantizer::require_dynamic_scales() const {
  if (defaults && !defaults->refusal_of_dynamic_scales.empty()) {
    fail(defaults->refusal_of_dynamic_scales);
  }
}

BlockSource Quantizer::quantize_expert(BlockSource matrices, std::array<bool, 3> is_wanted) const {
  MatrixSource& gate = matrices[kGate];
  MatrixSource& up = matrices[kUp];
  // Other engines apply gate's tensor scale to up too, so the two are rounded as one matrix.
  if (experts.scheme.has_tensor_scale() && is_wanted[kGate] && is_wanted[kUp]) {
    const std::vector floats = {as_floats(gate), as_floats(up)};
    if (can_stack(floats[0], floats[1])) {
      const MatrixSource both = experts.apply(stack(floats), false);
      gate = select_rows(both, IndexRange{0, up.rows}.indices());
      up = select_rows(both, IndexRange{up.rows, up.rows}.indices());
      is_wanted[kGate] = is_wanted[kUp] = false;
    }
  }
  for (const Projection projection : kProjections) {
    if (!is_wanted[projection]) continue;
    MatrixSource& matrix = matrices[projection];
    matrix = experts.apply(std::move(matrix), projection == kDown);
    if (matrix.scheme.scaling == ActivationScaling::Static) matrix.input_scale = 1;
  }
  return matrices;
}

}  // namespace moeq
