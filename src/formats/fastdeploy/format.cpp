#include "formats/fastdeploy/format.hpp"

#include <algorithm>

#include "formats/fastdeploy/paddle_names.hpp"
#include "formats/fastdeploy/reader.hpp"
#include "formats/fastdeploy/writer.hpp"

namespace moeq {
namespace {

std::optional<MixQuant> declared_in(const Folder& folder) {
  if (!member(folder.config, "quantization_config").contains("quantization")) return std::nullopt;
  return in_context(folder.config_path.string(), [&] { return MixQuant::parse(folder.config); });
}

// The checkpoint's own settings count if the request has no scheme or config.
std::optional<MixQuant> in_force(const Quantization& request, const Folder* folder) {
  if (!request.config.empty()) {
    return in_context("mix_quant",
                      [&] { return MixQuant::parse(parse_json_object(request.config)); });
  }
  return request.scheme.empty() && folder != nullptr ? declared_in(*folder) : std::nullopt;
}

std::optional<RecipeDefaults> recipe_defaults(const Quantization& request, const Folder* folder) {
  const std::optional<MixQuant> settings = in_force(request, folder);
  if (!settings) return std::nullopt;
  RecipeDefaults defaults{settings->hadamard_block, settings->dense, Rounding::FastDeploy};
  if (settings->is_dynamic) {
    defaults.refusal_of_static_scales =
        "found moe_dynamic_quant true, expected false with static activation scales";
  } else if (settings->experts_are_stored) {
    defaults.refusal_of_dynamic_scales =
        "found float experts, but the mix_quant settings ask for static activation scales; "
        "expected moe_dynamic_quant true, or a checkpoint made with `moeq quantize --calibration`";
  }
  return defaults;
}

bool recognizes(const Folder& folder) {
  return declared_in(folder) || has_fastdeploy_experts(folder);
}

void require_same_experts(const MixQuant& given, const MixQuant& declared) {
  const auto require = [](const char* key, const Json& found, const Json& expected) {
    if (found != expected)
      fail(key, ": found ", excerpt(found), " in the request, expected ", excerpt(expected),
           " as in this file");
  };
  require("hadamard_block_size", given.hadamard_block, declared.hadamard_block);
  require("moe_dynamic_quant", given.is_dynamic, declared.is_dynamic);
  require("is_permuted", given.is_permuted, declared.is_permuted);
}

std::unique_ptr<Reader> open_fastdeploy(const Folder& folder, const Request& request) {
  const std::optional<MixQuant> declared = declared_in(folder);
  const Quantization asked = request.quantization.value_or(Quantization{});
  // Settings in a request describe experts that are stored already, and ask for nothing of them.
  const bool only_describes = !asked.config.empty() && asked.scheme.empty() &&
                              !asked.hadamard_block && !request.calibrates &&
                              has_fastdeploy_experts(folder);
  const std::optional<MixQuant> settings = only_describes ? in_force(asked, nullptr) : declared;
  return in_context(folder.config_path.string(), [&] {
    if (!settings) {
      fail("found FastDeploy's quantized experts but no quantization_config, ",
           "expected mix_quant settings: only they tell the Hadamard block");
    }
    if (declared) require_same_experts(*settings, *declared);
    return open_fastdeploy(folder, *settings, only_describes);
  });
}

// The settings of an export that its tensors will not tell.
MixQuant settings_to_write(const Folder& folder, const Request& request, bool permutes) {
  MixQuant settings{.is_permuted = permutes};
  const Quantization quantization = request.quantization.value_or(Quantization{});
  if (const std::optional<MixQuant> asked = in_force(quantization, &folder)) {
    if (request.quantization && !asked->is_permuted) settings.is_permuted = false;
    if (!asked->dense_is_stored && quantization.dense.empty()) settings.dense = asked->dense;
  }
  return settings;
}

template <bool kPermutes>
void constrain(const Folder& folder, const Request& request, Recipes* recipes) {
  if (!folder.shape.is_ernie()) {
    fail(folder.config_path.string(), ": found the family ", folder.shape.family->model_type,
         ", expected ernie4_5_moe: FastDeploy has no quantized layout for others");
  }
  if (recipes == nullptr) return;
  if (!recipes->exceptions.empty()) {
    fail("found experts of several schemes, expected one: FastDeploy's settings hold no more");
  }
  const MixQuant settings = settings_to_write(folder, request, kPermutes);
  if (!settings.dense.empty()) recipes->dense.reset();  // FastDeploy quantizes them at load.
  Recipe& experts = recipes->experts;
  if (experts.rounding == Rounding::MinMax) {
    fail(
        "found a rounding that uses the code -8, expected search or fastdeploy: the format holds "
        "only -7 to 7");
  }
  recipes->narrow_search(Rounding::SearchSymmetric);
  const int64_t size = folder.shape.intermediate;
  if (!recipes->hadamard_is_given) {
    experts.hadamard_block = static_cast<int>(std::min<int64_t>(size & -size, 512));
  }
  if (settings.is_permuted && experts.scheme.scaling == ActivationScaling::Static) {
    experts.scheme.group_size = 0;
  }
}

template <bool kPermutes>
void plan(const ModelBlocks& model, const Inventory& inventory, const Request& request,
          Export& result) {
  plan_fastdeploy(model, inventory, settings_to_write(model.folder(), request, kPermutes), result);
  result.serve_command = "fastdeploy serve --model";
}

}  // namespace

Format fastdeploy_format() {
  return {
      .translate =
          [](Folder& folder) { show_under_torch_names(folder.store, folder.config, folder.shape); },
      .recognizes = recognizes,
      .open = open_fastdeploy,
      .recipe_defaults = recipe_defaults,
      .code_tensors = {"quant_weight"},
      .config_keys = {"is_quantized", "is_moe_quantized", "is_permuted", "moe_dynamic_quant"},
      .targets = {{"fastdeploy", constrain<true>, plan<true>},
                  {"fastdeploy-unpermuted", constrain<false>, plan<false>}}};
}

}  // namespace moeq
