#include "convert/quantizer.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "formats/table.hpp"
#include "quant/matrix_views.hpp"

namespace moeq {
namespace {

bool covers(const PatternSet& patterns, const std::string& module) {
  for (auto dot = module.find('.'); dot != module.npos; dot = module.find('.', dot + 1)) {
    if (patterns.has_name(module.substr(0, dot))) return true;
  }
  return patterns.find(module) != nullptr;
}

std::vector<std::string> covering_none(const PatternSet& patterns,
                                       const std::set<std::string>& modules) {
  std::vector<std::string> unmatched = patterns.unmatched(modules);
  std::erase_if(unmatched, [&](const std::string& text) {
    const auto child = modules.lower_bound(text + ".");
    return child != modules.end() && child->starts_with(text + ".");
  });
  return unmatched;
}

}  // namespace

Quantizer::Quantizer(const Quantization& request, const Folder* folder)
    : Recipes{.experts = Recipe::named(request.scheme.empty() ? "w4afp8" : request.scheme),
              .hadamard_is_given = request.hadamard_block.has_value(),
              .rounding_is_given = !request.rounding.empty(),
              .dense_is_given = !request.dense.empty()},
      ignore(request.ignore),
      defaults(find_recipe_defaults(request, folder)) {
  // Neighbours of one scheme share a set, since a budget names thousands of experts.
  for (auto next = request.exceptions.begin(); next != request.exceptions.end();) {
    const std::string& scheme = next->second;
    std::vector<std::string> patterns;
    for (; next != request.exceptions.end() && next->second == scheme; ++next) {
      patterns.push_back(next->first);
    }
    exceptions.push_back(Recipe::named(scheme));
    excepted_.emplace_back(patterns);
  }
  if (const std::optional<RecipeDefaults> asked = defaults) {
    set_hadamard_block(asked->hadamard_block);
    hadamard_is_given = true;
    if (!asked->dense.empty()) dense = Recipe::named(asked->dense);
    set_rounding(asked->rounding);
  }
  if (dense_is_given) dense = Recipe::named(request.dense);
  if (request.hadamard_block) {
    set_hadamard_block(*request.hadamard_block);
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
  const auto is_int4 = [](const Recipe* recipe) {
    return recipe->scheme.weights == WeightType::Int4;
  };
  if (std::ranges::none_of(all(), is_int4)) {
    fail("found a group size with ", experts.scheme.describe(), ", expected it with int4 weights");
  }
  if (size < 1) fail("found a group size of ", size, ", expected a positive one");
  for (Recipe* recipe : all()) {
    if (!is_int4(recipe)) continue;
    if (const int named = recipe->scheme.group_size; named != kTileColumns && named != size) {
      fail("found a group size of ", size, " and a scheme's name with ", named, ", expected one");
    }
    recipe->scheme.group_size = size;
    recipe->scheme.require_runnable(kMaxColumns);
  }
}

bool Quantizer::ignores(const std::string& module) const { return covers(ignore, module); }

std::vector<std::string> Quantizer::unmatched_patterns(const std::set<std::string>& modules) const {
  return covering_none(ignore, modules);
}

const Recipe* Quantizer::recipe_for(const std::vector<std::string>& names) const {
  const auto is_in = [&](const PatternSet& patterns) {
    return std::ranges::any_of(names, [&](auto& name) { return covers(patterns, name); });
  };
  if (is_in(ignore)) return nullptr;
  for (std::size_t index = exceptions.size(); index-- > 0;) {
    if (is_in(excepted_[index])) return &exceptions[index];
  }
  return &experts;
}

std::vector<std::string> Quantizer::unmatched_exceptions(
    const std::set<std::string>& of_experts) const {
  std::vector<std::string> unmatched;
  for (const PatternSet& patterns : excepted_) {
    std::ranges::move(covering_none(patterns, of_experts), std::back_inserter(unmatched));
  }
  return unmatched;
}

void Quantizer::prepare_for(const Calibration& calibration) {
  const RecipeDefaults asked = defaults.value_or(RecipeDefaults{});
  for (Recipe* recipe : of_experts()) {
    Scheme& scheme = recipe->scheme;
    if (scheme.weights == WeightType::Fp4) {
      fail("found the scheme ", scheme.describe(),
           ", expected int4, int8 or FP8 weights for calibration");
    }
    // A format's own rounding serves only to give its very bytes, which calibration changes anyway.
    if (!rounding_is_given) recipe->rounding = Rounding::Search;
    if (!calibration.static_scales && asked.refusal_of_dynamic_scales.empty()) continue;
    if (!asked.refusal_of_static_scales.empty()) fail(asked.refusal_of_static_scales);
    if (scheme.activations == ActivationType::Unquantized ||
        scheme.scaling == ActivationScaling::PerGroup) {
      fail("found the scheme ", scheme.describe(),
           ", expected one with a scale per token for a static one to replace");
    }
    scheme.scaling = ActivationScaling::Static;
  }
}

void Quantizer::require_dynamic_scales() const {
  if (defaults && !defaults->refusal_of_dynamic_scales.empty()) {
    fail(defaults->refusal_of_dynamic_scales);
  }
}

BlockSource quantize_expert(BlockSource matrices, std::array<const Recipe*, 3> recipes) {
  MatrixSource& gate = matrices[kGate];
  MatrixSource& up = matrices[kUp];
  // Other engines apply gate's tensor scale to up too, so the two are rounded as one matrix.
  if (recipes[kUp] != nullptr && recipes[kUp]->scheme.has_tensor_scale() &&
      recipes[kGate] == recipes[kUp]) {
    const std::vector floats = {as_floats(gate), as_floats(up)};
    if (can_stack(floats[0], floats[1])) {
      const MatrixSource both = recipes[kUp]->apply(stack(floats), false);
      gate = select_rows(both, IndexRange{0, up.rows}.indices());
      up = select_rows(both, IndexRange{up.rows, up.rows}.indices());
      recipes[kGate] = recipes[kUp] = nullptr;
    }
  }
  for (const Projection projection : kProjections) {
    if (recipes[projection] == nullptr) continue;
    MatrixSource& matrix = matrices[projection];
    matrix = recipes[projection]->apply(std::move(matrix), projection == kDown);
    if (matrix.scheme.scaling == ActivationScaling::Static) matrix.input_scale = 1;
  }
  return matrices;
}

}  // namespace moeq
