#include "formats/gptq/format.hpp"

#include <algorithm>
#include <sstream>

#include "formats/common/module_reader.hpp"
#include "formats/floats/format.hpp"
#include "formats/gptq/matrix.hpp"

namespace moeq {
namespace {

using gptq::Convention;
using gptq::Words;
using gptq::Zeros;

// Each tool's own, which loaders take where config.json has no settings.
const std::vector<std::string> kSettingsFiles = {"quantize_config.json", "quantization_config.json",
                                                 "quant_config.json"};

// Their lists of modules to skip have no agreed syntax, so the tensors decide.
class GptqReader final : public ModuleReader {
 public:
  GptqReader(const Folder& folder, std::string format, const Convention& convention,
             bool needs_groups)
      : ModuleReader(folder),
        format_(std::move(format)),
        convention_(convention),
        needs_groups_(needs_groups) {}

  [[nodiscard]] std::string format() const override { return format_; }

 private:
  [[nodiscard]] StoredMatrix open(const Module& module) const override {
    const auto has = [&](const char* leaf) { return store().contains(module.tensor(leaf)); };
    if (module.slices > 0 || (!has("qweight") && !has("qzeros"))) {
      return open_unquantized(store(), module);
    }
    if (needs_groups_) static_cast<void>(store().at(module.tensor("g_idx")));
    StoredMatrix matrix = gptq::open_matrix(store(), module, convention_);
    // AutoGPTQ gives every module a bias, and fills those that the model lacks with zeros.
    if (has("bias") && module.name.find(".experts.") != std::string::npos) {
      const StoredTensor& bias = store().at(module.tensor("bias"));
      bias.require_shape({module.rows});
      if (!bias.has_values ||
          std::ranges::count(bias.read_floats(0, module.rows), 0.0F) == module.rows) {
        matrix.tensors.push_back(bias.name);
      }
    }
    return matrix;
  }

  std::string format_;
  Convention convention_;
  bool needs_groups_;
};

std::string first_key(const Json& settings, const char* usual, const char* other) {
  return member(settings, usual).is_null() && !member(settings, other).is_null() ? other : usual;
}

std::size_t choice_in_any_case(const Json& settings, const std::string& key,
                               const std::vector<std::string>& choices) {
  return choice_at({{key, lower_case(string_at(settings, key, choices[0]))}}, key, choices);
}

void refuse_if_set(const Json& settings, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (const Json& value = member(settings, key); !value.empty()) {
      fail(key, ": found ", excerpt(value), ", which moeq does not apply; expected none");
    }
  }
}

// `overrides` has settings of their own for some modules.
Convention sizes_in(const Json& settings, const Json& overrides) {
  const std::string bits = first_key(settings, "bits", "w_bit");
  const int64_t group_size =
      integer_at(settings, first_key(settings, "group_size", "q_group_size"), -1, kMaxColumns, 128);
  Convention convention{.is_symmetric = boolean_at(settings, "sym", true),
                        .bits = static_cast<int>(integer_at(settings, bits, 1, 16)),
                        .group_size = static_cast<int>(std::max<int64_t>(group_size, 0)),
                        .has_overrides = !overrides.empty()};
  for (const Json& own : overrides) {
    if (member(own, "sym") == false) convention.is_symmetric = false;
  }
  return convention;
}

bool is_by_gptqmodel_since_0_9(const Json& settings) {
  const Json& named = member(member(settings, "meta"), "quantizer");
  return std::ranges::any_of(named.is_array() ? named : Json::array({named}), [](const Json& tool) {
    std::istringstream text(tool.is_string() ? lower_case(tool) : "");
    std::string name;
    std::pair version(0, 0);
    char dot = 0;
    std::getline(text, name, ':') >> version.first >> dot >> version.second;
    return name == "gptqmodel" && version >= std::pair(0, 9);
  });
}

Convention gptq_convention(const Json& settings) {
  refuse_if_set(settings, {"rotation", "adapter"});
  choice_at(settings, "pack_dtype", {"int32"}, "int32");
  if (boolean_at(settings, "is_marlin_format", false)) {
    fail("is_marlin_format: found true, expected GPTQ's own layout");
  }
  Convention convention = sizes_in(settings, member(settings, "dynamic"));
  convention.reorders =
      member(settings, "desc_act") == true && member(settings, "static_groups") != true;
  const std::string key = first_key(settings, "checkpoint_format", "format");
  if (choice_in_any_case(settings, key, {"gptq", "gptq_v2"}) == 0) {
    convention.zeros =
        is_by_gptqmodel_since_0_9(settings) ? Zeros::OneLess : Zeros::OneLessWithoutZero;
  }
  return convention;
}

Convention as_awq(Convention convention) {
  convention.words = Words::OfOutputs;
  convention.is_symmetric = false;
  return convention;
}

Convention awq_convention(const Json& settings) {
  refuse_if_set(settings, {"rotation", "adapter"});
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    choice_in_any_case(settings, key, {"gemm"});
  }
  if (lower_case(string_at(settings, "backend", "")) == "llm-awq") {
    fail("backend: found llm-awq, expected AutoAWQ's layout gemm");
  }
  return as_awq(sizes_in(settings, member(settings, "dynamic")));
}

Convention auto_round_convention(const Json& settings) {
  refuse_if_set(settings, {"rotation_config"});
  const Json& overrides = member(settings, "extra_config");
  choice_at(settings, "data_type", {"int"}, "int");
  integer_at(settings, "act_bits", 16, 32, 16);
  for (const Json& own : overrides) {
    in_context("extra_config", [&] { integer_at(own, "act_bits", 16, 32, 16); });
  }
  Convention convention = sizes_in(settings, overrides);
  const std::size_t packing =
      choice_in_any_case(settings, "packing_format",
                         {"auto_round:auto_gptq", "auto_round:gptq", "auto_round:auto_awq",
                          "auto_round:awq", "auto_round:gptqmodel", "auto_round"});
  if (packing < 2) convention.zeros = Zeros::OneLessWithoutZero;
  return packing == 2 || packing == 3 ? as_awq(convention) : convention;
}

// The oldest files do not name their method, and AutoAWQ's have a key of their own.
std::unique_ptr<Reader> open_with(const Folder& folder, const Json& settings) {
  const std::vector<std::string> methods = {"gptq", "awq", "auto-round"};
  const std::size_t method =
      choice_at(settings, "quant_method", methods, settings.contains("w_bit") ? "awq" : "gptq");
  constexpr std::array kConventions = {gptq_convention, awq_convention, auto_round_convention};
  const bool needs_groups = method == 0 && boolean_at(settings, "desc_act", false);
  return std::make_unique<GptqReader>(folder, methods[method], kConventions.at(method)(settings),
                                      needs_groups);
}

bool has_codes(const Folder& folder) {
  return folder.store.has_any(
      [](const StoredTensor& tensor) { return leaf_of(tensor.name) == "qweight"; });
}

std::optional<Path> settings_file_of(const Folder& folder) {
  for (const std::string& name : kSettingsFiles) {
    if (exists(folder.store.folder() / name)) return folder.store.folder() / name;
  }
  return std::nullopt;
}

bool has_settings_file_alone(const Folder& folder) {
  return folder.settings().is_null() && settings_file_of(folder) && has_codes(folder);
}

std::unique_ptr<Reader> open_gptq(const Folder& folder, const Request& /*request*/) {
  if (!has_codes(folder)) return open_floats(folder);
  const std::optional<Path> path = settings_file_of(folder);
  if (!folder.settings().is_null() || !path) {
    return folder.with_settings([&](const Json& settings) { return open_with(folder, settings); });
  }
  const Json settings = read_json_object(*path);
  return in_context(path->string(), [&] { return open_with(folder, settings); });
}

}  // namespace

Format gptq_format() {
  return {.method = "gptq",
          .recognizes = has_settings_file_alone,
          .open = open_gptq,
          .code_tensors = {"qweight"},
          .settings_files = kSettingsFiles};
}

Format awq_format() { return {.method = "awq", .open = open_gptq}; }

Format auto_round_format() { return {.method = "auto-round", .open = open_gptq}; }

}  // namespace moeq
