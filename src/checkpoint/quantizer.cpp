#include "checkpoint/quantizer.hpp"

#include "core/error.hpp"

namespace moeq {
namespace {

bool asks_for_static_scales(const std::optional<MixQuant>& settings) {
  return settings && settings->experts_are_stored && !settings->is_dynamic;
}

}  // namespace

Quantizer::Quantizer(const Quantization& request, const std::optional<MixQuant>& declared)
    : experts(Recipe::named(request.scheme.empty() ? "w4afp8" : request.scheme)),
      ignore(request.ignore),
      settings(request.scheme.empty() ? declared : std::nullopt),
      hadamard_is_given(request.hadamard_block.has_value()),
      rounding_is_given(!request.rounding.empty()),
      dense_is_given(!request.dense.empty()) {
  if (!request.config.empty()) {
    settings =
        in_context("mix_quant", [&] { return MixQuant::parse(parse_json_object(request.config)); });
  }
  if (settings) {
    experts.hadamard_block = settings->hadamard_block;
    hadamard_is_given = true;
    if (!settings->dense.empty()) dense = Recipe::named(settings->dense);
    set_rounding(Rounding::FastDeploy);
  }
  if (dense_is_given) dense = Recipe::named(request.dense);
  if (request.hadamard_block) {
    experts.hadamard_block = *request.hadamard_block;
    if (experts.hadamard_block < 1) {
      fail("found a Hadamard block of ", experts.hadamard_block,
           ", expected a power of two; 1 means no rotation");
    }
  }
  if (rounding_is_given) {
    constexpr std::array kRoundings = {Rounding::Search, Rounding::MinMax, Rounding::FastDeploy};
    set_rounding(kRoundings.at(choice_at({{"rounding", request.rounding}}, "rounding",
                                         {"search", "minmax", "fastdeploy"})));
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

void Quantizer::set_rounding(Rounding rounding) {
  experts.rounding = rounding;
  if (dense) dense->rounding = rounding;
}

void Quantizer::narrow_search(Rounding rounding) {
  if (experts.rounding == Rounding::Search) experts.rounding = rounding;
  if (dense && dense->rounding == Rounding::Search) dense->rounding = rounding;
}

void Quantizer::prepare_for(const Calibration& calibration) {
  // FastDeploy's rounding serves only to give its very bytes, which calibration changes anyway.
  if (!rounding_is_given) experts.rounding = Rounding::Search;
  if (!calibration.static_scales && !asks_for_static_scales(settings)) return;
  if (settings && settings->is_dynamic)
    fail("found moe_dynamic_quant true, expected false with static activation scales");
  if (experts.scheme.activations == ActivationType::Unquantized ||
      experts.scheme.scaling == ActivationScaling::PerGroup) {
    fail("found the scheme ", experts.scheme.describe(),
         ", expected one with a scale per token for a static one to replace");
  }
  experts.scheme.scaling = ActivationScaling::Static;
}

void Quantizer::require_dynamic_scales() const {
  if (asks_for_static_scales(settings)) {
    fail(
        "found float experts, but the mix_quant settings ask for static activation scales; "
        "expected moe_dynamic_quant true, ",
        "or a checkpoint made with `moeq quantize --calibration`");
  }
}

MatrixSource Quantizer::quantize_expert(MatrixSource source, bool is_down) const {
  MatrixSource result = experts.apply(std::move(source), is_down);
  if (result.scheme.scaling == ActivationScaling::Static) result.input_scale = 1;
  return result;
}

}  // namespace moeq
