#include "formats/compressed_tensors/scheme.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>
#include <sstream>

#include "core/error.hpp"
#include "layout/layout.hpp"
#include "quant/recipe.hpp"

namespace moeq::compressed_tensors {
namespace {

// The library checks its settings with pydantic, which takes 4.0 and "4" for an integer.
void respell_integer(Json& value) {
  double number = value.is_number_float() ? value.get<double>() : 0.5;
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data(), end, number).ptr != end) return;
  }
  if (std::abs(number) <= kMaxColumns && number == std::floor(number)) value = int64_t(number);
}

void respell_boolean(Json& value) {
  const std::string text = lower_case(value.is_string() ? value.get<std::string>() : value.dump());
  const auto is_in = [&](const std::set<std::string>& words) { return words.contains(text); };
  if (is_in({"1", "1.0", "true", "t", "yes", "y", "on"})) value = true;
  if (is_in({"0", "0.0", "false", "f", "no", "n", "off"})) value = false;
}

// The arguments of weights or of activations, each in the spelling that the library writes.
Json respelt(Json json) {
  require_known_keys(
      json, {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure",
             "sub_block_structure", "scale_block_structure", "dynamic", "actorder", "scale_dtype",
             "zp_dtype", "observer", "observer_kwargs"});
  for (const char* key : {"num_bits", "group_size"}) respell_integer(json[key]);
  for (const char* key : {"symmetric", "dynamic", "actorder"}) respell_boolean(json[key]);
  for (const char* key : {"type", "strategy", "actorder"}) {
    if (json[key].is_string()) json[key] = lower_case(json[key]);
  }
  if (const std::string dtype = string_at(json, "scale_dtype", "torch.");
      !dtype.starts_with("torch.")) {
    json["scale_dtype"] = "torch." + dtype;
  }
  return json;
}

// With the library's defaults filled in.
struct Arguments {
  explicit Arguments(const Json& json) {
    bits = integer_at(json, "num_bits", 1, 64, 8);
    is_float = choice_at(json, "type", {"int", "float"}, "int") == 1;
    symmetric = boolean_at(json, "symmetric", true);
    group_size = static_cast<int>(integer_at(json, "group_size", -1, kMaxColumns, 0));
    const char* implied = group_size > 0 ? "group" : "tensor";
    strategy = string_at(json, "strategy", group_size < 0 ? "channel" : implied);
    dynamic = boolean_at(json, "dynamic", false);
    if (strategy == "group" && group_size <= 0) fail("found groups without a group_size");
    for (const char* key : {"sub_block_structure", "scale_block_structure"}) {
      if (!member(json, key).is_null()) fail("found a ", key, ", which moeq does not apply");
    }
  }

  int64_t bits;
  bool is_float;
  bool symmetric;
  int group_size;
  std::string strategy;
  bool dynamic;
};

std::vector<int64_t> parse_block(const Json& json) {
  std::vector<int64_t> block(2);
  const Json& value = member(json, "block_structure");
  if (value.is_string()) {
    char separator = 0;
    std::istringstream text(value.get<std::string>());
    text.imbue(std::locale::classic());
    text >> block[0] >> separator >> block[1];
  } else {
    block = integers_at(json, "block_structure", 1, kMaxColumns);
  }
  if (block.size() != 2 || std::ranges::min(block) < 1 || std::ranges::max(block) > kMaxColumns) {
    fail("block_structure: found ", excerpt(value), ", expected [rows, columns]");
  }
  return block;
}

bool parse_actorder(const Json& json) {
  if (!member(json, "actorder").is_string()) return boolean_at(json, "actorder", false);
  return choice_at(json, "actorder", {"group", "dynamic", "weight", "static"}) < 2;
}

void parse_weights(const Json& json, Scheme& scheme) {
  const Arguments weights(json);
  if (weights.bits != 8 && weights.bits != 4) {
    fail("num_bits: found ", weights.bits, ", expected 4 or 8");
  }
  if (weights.dynamic) fail("dynamic: found true, expected stored scales");
  scheme.weights = weights.bits == 4 ? WeightType::Int4 : WeightType::Int8;
  if (weights.is_float) scheme.weights = weights.bits == 4 ? WeightType::Fp4 : WeightType::Fp8;
  scheme.zero_points = !weights.symmetric;
  if (scheme.weights == WeightType::Fp4) {
    const bool is_mx =
        choice_at(json, "strategy", {"group", "tensor_group"}, weights.strategy) == 0;
    const Scheme named = Recipe::named(is_mx ? "mxfp4" : "nvfp4").scheme;
    scheme.scale_type = named.scale_type;
    scheme.group_size =
        static_cast<int>(integer_at(json, "group_size", named.group_size, named.group_size));
    scheme.reordered = parse_actorder(json);
    return;
  }
  choice_at(json, "strategy", {"tensor", "channel", "group", "block"}, weights.strategy);
  if (weights.strategy == "tensor") scheme.group_rows = 0;
  if (weights.strategy == "group") {
    scheme.group_size = weights.group_size;
    scheme.reordered = parse_actorder(json);
  }
  if (weights.strategy == "block") {
    const auto block = parse_block(json);
    scheme.group_rows = static_cast<int>(block[0]);
    scheme.group_size = static_cast<int>(block[1]);
  }
}

void parse_activations(const Json& json, Scheme& scheme) {
  const Arguments input(json);
  if (input.bits != 8) fail("num_bits: found ", input.bits, ", expected 8");
  if (!input.symmetric)
    fail("symmetric: found false, expected true: activations have no zero points");
  // The library rounds the scales that it computes to this type.
  if (input.dynamic) {
    choice_at(json, "scale_dtype",
              {"torch.float32", "torch.float", "torch.float64", "torch.double", "torch.bfloat16",
               "torch.float16", "torch.half"},
              "torch.float32");
  }
  scheme.activations = input.is_float ? ActivationType::Fp8 : ActivationType::Int8;
  if (input.dynamic && input.strategy == "token") {
    scheme.scaling = ActivationScaling::PerToken;
  } else if (input.dynamic && input.strategy == "group" && input.group_size == kActivationGroup) {
    scheme.scaling = ActivationScaling::PerGroup;
  } else if (!input.dynamic && input.strategy == "tensor") {
    scheme.scaling = ActivationScaling::Static;
  } else {
    fail("found ", input.dynamic ? "dynamic" : "static", " scales by ", input.strategy,
         input.group_size > 0 ? concat(" of ", input.group_size) : "",
         ", expected dynamic ones by token or by group of 128, or a static one by tensor");
  }
}

Json arguments(int bits, bool is_float, const char* strategy, int group_size, bool dynamic) {
  return {{"num_bits", bits},
          {"type", is_float ? "float" : "int"},
          {"symmetric", true},
          {"strategy", strategy},
          {"group_size", group_size > 0 ? Json(group_size) : Json()},
          {"block_structure", nullptr},
          {"dynamic", dynamic},
          {"actorder", nullptr}};
}

Json weight_arguments(const Scheme& scheme) {
  const bool is_float = !traits_of(scheme.weights).is_integer;
  const char* strategy = scheme.group_size == 0 ? "channel" : "group";
  if (scheme.group_rows != 1) strategy = scheme.group_rows == 0 ? "tensor" : "block";
  if (scheme.has_tensor_scale()) strategy = "tensor_group";
  Json json = arguments(scheme.weight_bits(), is_float, strategy,
                        scheme.group_rows == 1 ? scheme.group_size : 0, false);
  if (scheme.group_rows > 1) json["block_structure"] = {scheme.group_rows, scheme.group_size};
  json["symmetric"] = !scheme.zero_points;
  if (scheme.weights == WeightType::Fp4) {
    json["scale_dtype"] = scheme.has_tensor_scale() ? "torch.float8_e4m3fn" : "torch.uint8";
  }
  return json;
}

Json activation_arguments(const Scheme& scheme) {
  if (scheme.activations == ActivationType::Unquantized) return nullptr;
  const bool is_float = scheme.activations == ActivationType::Fp8;
  switch (scheme.scaling) {
    case ActivationScaling::PerToken: return arguments(8, is_float, "token", 0, true);
    case ActivationScaling::PerGroup:
      return arguments(8, is_float, "group", kActivationGroup, true);
    case ActivationScaling::Static: break;
  }
  return arguments(8, is_float, "tensor", 0, false);
}

}  // namespace

bool has_fp4_inputs(const Json& group) {
  const Json& inputs = member(group, "input_activations");
  if (!inputs.is_object()) return false;
  const Json json = in_context("input_activations", [&] { return respelt(inputs); });
  return json["type"] == "float" && json["num_bits"] == 4;
}

Scheme parse_group(const Json& group) {
  require_known_keys(group,
                     {"targets", "weights", "input_activations", "output_activations", "format"});
  const auto has = [&](const char* key) { return !member(group, key).is_null(); };
  if (has("output_activations")) fail("found output_activations, which moeq does not apply");
  Scheme scheme;
  if (has("weights")) {
    const Json& json = object_at(group, "weights");
    in_context("weights", [&] { parse_weights(respelt(json), scheme); });
  }
  if (has("input_activations") && !(scheme.weights == WeightType::Fp4 && has_fp4_inputs(group))) {
    const Json& json = object_at(group, "input_activations");
    in_context("input_activations", [&] { parse_activations(respelt(json), scheme); });
  }
  scheme.require_runnable(kMaxColumns);
  return scheme;
}

Json preset_group(const std::string& name) {
  const auto named = [](const char* recipe) { return Recipe::named(recipe).scheme; };
  static const std::map<std::string, Scheme> kPresets = {
      {"W8A8", named("w8a8")},
      {"INT8", named("w8a8")},
      {"W4A16", named("w4a16")},
      {"W4A16_ASYM", named("w4a16-asym")},
      {"W4A8", named("w4a8")},
      {"W8A16", {.weights = WeightType::Int8, .group_size = 128}},
      {"MXFP8A16", {.weights = WeightType::Fp8, .group_size = 32}},
      {"MXFP4", named("mxfp4")},
      {"MXFP4A16", named("mxfp4")},
      {"NVFP4", named("nvfp4")},
      {"NVFP4A16", named("nvfp4")},
      {"W4AFP8", named("w4afp8")},
      {"FP8_DYNAMIC", named("fp8-channel")},
      {"FP8_BLOCK", named("fp8-block")},
      {"FP8",
       {.weights = WeightType::Fp8,
        .group_rows = 0,
        .activations = ActivationType::Fp8,
        .scaling = ActivationScaling::Static}}};
  const std::string key = upper_case(name);
  if (key == "UNQUANTIZED") return Json::object();
  std::vector<std::string> names;
  names.reserve(kPresets.size());
  for (const auto& preset : kPresets) names.push_back(preset.first);
  Json group = group_of(kPresets.at(names[choice_at({{"preset", key}}, "preset", names)]));
  group.erase("format");
  if (key.ends_with("FP4")) group["input_activations"] = group["weights"];
  return group;
}

Json group_of(const Scheme& scheme) {
  return {{"weights", weight_arguments(scheme)},
          {"input_activations", activation_arguments(scheme)},
          {"output_activations", nullptr},
          {"format", format_of(scheme)}};
}

std::string format_of(const Scheme& scheme) {
  if (scheme.weights == WeightType::Fp4) {
    return scheme.has_tensor_scale() ? "nvfp4-pack-quantized" : "mxfp4-pack-quantized";
  }
  const bool weights_only = scheme.activations == ActivationType::Unquantized;
  if (scheme.weights == WeightType::Fp8)
    return weights_only ? "naive-quantized" : "float-quantized";
  // vLLM wants W4AFP8 packed, though the library would not pack it by default.
  const bool is_w4afp8 =
      scheme.weights == WeightType::Int4 && scheme.activations == ActivationType::Fp8;
  return weights_only || is_w4afp8 ? kPacked : "int-quantized";
}

}  // namespace moeq::compressed_tensors
