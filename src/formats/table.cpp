#include "formats/table.hpp"

#include "formats/block_fp8/format.hpp"
#include "formats/compressed_tensors/format.hpp"
#include "formats/fastdeploy/format.hpp"
#include "formats/floats/format.hpp"
#include "formats/gptq/format.hpp"
#include "formats/modelopt/format.hpp"
#include "formats/mxfp4/format.hpp"
#include "formats/packed/format.hpp"
#include "formats/tensorrt/format.hpp"

namespace moeq {

const std::vector<Format>& formats() {
  // The first that recognizes a checkpoint opens it, so floats come last.
  static const std::vector<Format> table = {
      packed_format(),   compressed_tensors_format(), block_fp8_format(), gptq_format(),
      awq_format(),      auto_round_format(),         mxfp4_format(),     modelopt_format(),
      tensorrt_format(), fastdeploy_format(),         floats_format()};
  return table;
}

std::unique_ptr<const Folder> open_folder(const Path& path) {
  auto folder = std::make_unique<Folder>(path);
  for (const Format& format : formats()) {
    if (format.translate != nullptr) format.translate(*folder);
  }
  return folder;
}

std::unique_ptr<Reader> open_reader(const Folder& folder, const Request& request) {
  std::vector<std::string> methods;
  for (const Format& format : formats()) {
    const bool is_named =
        !format.method.empty() && member(folder.settings(), "quant_method") == format.method;
    if (is_named || (format.recognizes != nullptr && format.recognizes(folder))) {
      return format.open(folder, request);
    }
    if (!format.method.empty()) methods.push_back(format.method);
  }
  // It is none of them, so this refuses it.
  folder.with_settings([&](const Json& settings) { choice_at(settings, "quant_method", methods); });
  fail(folder.config_path.string(), ": found settings of no known format");
}

std::optional<RecipeDefaults> find_recipe_defaults(const Quantization& request,
                                                   const Folder* folder) {
  for (const Format& format : formats()) {
    if (format.recipe_defaults == nullptr) continue;
    if (auto defaults = format.recipe_defaults(request, folder)) return defaults;
  }
  return std::nullopt;
}

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  for (const Format& format : formats()) {
    for (const Target& target : format.targets) names.push_back(target.name);
  }
  return names;
}

const Target& target_named(const std::string& name) {
  std::vector<const Target*> targets;
  for (const Format& format : formats()) {
    for (const Target& target : format.targets) targets.push_back(&target);
  }
  return *targets[choice_at({{"format", name}}, "format", target_names())];
}

std::vector<std::string> of_all_formats(std::vector<std::string> Format::* list) {
  std::vector<std::string> all;
  for (const Format& format : formats()) {
    all.insert(all.end(), (format.*list).begin(), (format.*list).end());
  }
  return all;
}

}  // namespace moeq
