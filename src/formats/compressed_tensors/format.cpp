#include "formats/compressed_tensors/format.hpp"

#include "formats/compressed_tensors/reader.hpp"
#include "formats/compressed_tensors/writer.hpp"

namespace moeq {
namespace {

constexpr const char* kName = "compressed-tensors";
constexpr const char* kOldKey = "compression_config";

void find_old_settings(Folder& folder) {
  if (folder.settings().is_null() && !member(folder.config, kOldKey).is_null()) {
    folder.settings_key = kOldKey;
  }
}

// The oldest files do not name their method.
bool has_groups_alone(const Folder& folder) {
  const Json& settings = folder.settings();
  return member(settings, "quant_method").is_null() && settings.contains("config_groups");
}

std::unique_ptr<Reader> open_compressed_tensors(const Folder& folder, const Request& /*request*/) {
  return folder.with_settings(
      [&](const Json& settings) { return open_compressed_tensors(folder, settings); });
}

void constrain(const Folder& folder, const Request& /*request*/, Recipes* recipes) {
  in_context(folder.config_path.string(),
             [&] { folder.shape.require_architecture("a compressed-tensors export"); });
  if (recipes == nullptr) return;
  if (!recipes->hadamard_is_given) recipes->set_hadamard_block(1);
  recipes->narrow_search(Rounding::SearchPositive);
}

}  // namespace

Format compressed_tensors_format() {
  return {.translate = find_old_settings,
          .method = kName,
          .recognizes = has_groups_alone,
          .open = open_compressed_tensors,
          .code_tensors = {"weight_packed"},
          // An export may name experts that do not exist, to stop transformers.
          .config_keys = {kOldKey, "experts_implementation"},
          .targets = {{.name = kName,
                       .constrain = constrain,
                       .plan = plan_compressed_tensors,
                       .best_scheme = "w4a16-asym"}}};
}

}  // namespace moeq
