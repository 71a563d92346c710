#include "formats/packed/kinds.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "layout/v1.hpp"
#include "layout/v2.hpp"

namespace moeq::packed {
namespace {

template <class Value>
using Names = std::vector<std::pair<std::string, Value>>;

// Whether scales are rounded up to powers of two is a part of the name.
using Scaling = std::pair<ActivationScaling, bool>;
// So is whether they are narrow.
using Scales = std::pair<DType, bool>;

const Names<WeightType> kWeightNames = {
    {"int4", WeightType::Int4},     {"int8", WeightType::Int8},    {"fp8", WeightType::Fp8},
    {"bf16", WeightType::BFloat16}, {"fp16", WeightType::Float16}, {"fp4", WeightType::Fp4}};
const Names<Scales> kScaleNames = {
    {"bf16", {DType::BFloat16, false}}, {"fp16", {DType::Float16, false}},
    {"fp32", {DType::Float32, false}},  {"e8m0", {DType::UInt8, false}},
    {"e4m3", {DType::Float8, false}},   {"fp16-narrow", {DType::Float16, true}},
    {"two-level", {DType::Int8, false}}};
const Names<ActivationType> kActivationNames = {{"unquantized", ActivationType::Unquantized},
                                                {"int8", ActivationType::Int8},
                                                {"fp8", ActivationType::Fp8}};
const Names<Scaling> kScalingNames = {{"token", {ActivationScaling::PerToken, false}},
                                      {"group", {ActivationScaling::PerGroup, false}},
                                      {"static", {ActivationScaling::Static, false}},
                                      {"group-ue8m0", {ActivationScaling::PerGroup, true}}};

const Names<Activation> kFunctionNames = {
    {"silu", Activation::Silu}, {"gelu_tanh", Activation::GeluTanh}, {"relu", Activation::Relu}};

const Names<bool ExpertFunction::*> kFunctionFlags = {
    {"biases", &ExpertFunction::has_biases},
    {"gate", &ExpertFunction::has_gate},
    {"weighs_input", &ExpertFunction::weighs_input}};

// A limit that is infinite is null.
const Names<float ExpertFunction::*> kFunctionNumbers = {
    {"alpha", &ExpertFunction::alpha},
    {"gate_limit", &ExpertFunction::gate_limit},
    {"activated_limit", &ExpertFunction::activated_limit},
    {"up_limit", &ExpertFunction::up_limit},
    {"up_offset", &ExpertFunction::up_offset}};

int lowest_version(const BlockLayout& layout) {
  const bool has_new_tiles = std::ranges::any_of(
      layout.matrices, [](const MatrixLayout& matrix) { return v2::has_new_tiles(matrix.scheme); });
  return has_new_tiles || !layout.function.is_plain() ? v2::kVersion : v1::kVersion;
}

template <class Value>
Value value_at(const Json& json, const char* key, const Names<Value>& names) {
  std::vector<std::string> choices(names.size());
  std::ranges::transform(names, choices.begin(), &Names<Value>::value_type::first);
  return names[choice_at(json, key, choices)].second;
}

Json scheme_to_json(const Scheme& scheme) {
  const auto name = [&](const auto& names, auto value) {
    for (const auto& [text, named] : names) {
      if (named == value) return text;
    }
    fail("found ", scheme.describe(), ", expected a scheme that the packed format holds");
  };
  return {{"weights", name(kWeightNames, scheme.weights)},
          {"group_size", scheme.group_size},
          {"group_rows", scheme.group_rows},
          {"scale_type", name(kScaleNames, Scales(scheme.scale_type, scheme.narrow_scales))},
          {"zero_points", scheme.zero_points},
          {"reordered", scheme.reordered},
          {"activations", name(kActivationNames, scheme.activations)},
          {"activation_scaling",
           name(kScalingNames, Scaling(scheme.scaling, scheme.power_of_two_scales))},
          {"hadamard_block", scheme.hadamard_block}};
}

// Nothing has a default: what is not recorded is not guessed.
Scheme parse_scheme(const Json& parent, const std::string& key) {
  const Json& json = object_at(parent, key);
  return in_context(key, [&] {
    require_known_keys(json, {"weights", "group_size", "group_rows", "scale_type", "zero_points",
                              "reordered", "activations", "activation_scaling", "hadamard_block"});
    const auto [scaling, power_of_two] = value_at(json, "activation_scaling", kScalingNames);
    const auto [scale_type, narrow] = value_at(json, "scale_type", kScaleNames);
    return Scheme{.weights = value_at(json, "weights", kWeightNames),
                  .group_size = static_cast<int>(integer_at(json, "group_size", 0, kMaxColumns)),
                  .group_rows = static_cast<int>(integer_at(json, "group_rows", 0, kMaxRows)),
                  .scale_type = scale_type,
                  .zero_points = boolean_at(json, "zero_points"),
                  .reordered = boolean_at(json, "reordered"),
                  .activations = value_at(json, "activations", kActivationNames),
                  .scaling = scaling,
                  .hadamard_block =
                      static_cast<int>(integer_at(json, "hadamard_block", 1, kMaxHadamardBlock)),
                  .power_of_two_scales = power_of_two,
                  .narrow_scales = narrow};
  });
}

Json function_to_json(const ExpertFunction& function) {
  const auto name = std::ranges::find(kFunctionNames, function.activation,
                                      &Names<Activation>::value_type::second);
  Json json = {{"activation", name->first}};
  for (const auto& [key, flag] : kFunctionFlags) json[key] = function.*flag;
  for (const auto& [key, number] : kFunctionNumbers) {
    json[key] = function.*number == ExpertFunction::kNoLimit ? Json() : Json(function.*number);
  }
  return json;
}

ExpertFunction parse_function(const Json& json) {
  require_known_keys(json, {"activation", "biases", "gate", "weighs_input", "alpha", "gate_limit",
                            "activated_limit", "up_limit", "up_offset"});
  ExpertFunction function{.activation = value_at(json, "activation", kFunctionNames)};
  for (const auto& [key, flag] : kFunctionFlags) function.*flag = boolean_at(json, key);
  for (const auto& [key, number] : kFunctionNumbers) {
    const bool may_be_null = key.ends_with("limit") && json.contains(key);
    function.*number =
        float_at(json, key, may_be_null ? std::optional(ExpertFunction::kNoLimit) : std::nullopt);
  }
  return function;
}

Json kind_to_json(const BlockLayout& layout) {
  const MatrixLayout& last = layout.last();
  if (layout.is_dense()) {
    return {
        {"rows", last.rows}, {"columns", last.columns}, {"linear", scheme_to_json(last.scheme)}};
  }
  Json json = {{"hidden", last.rows},
               {"intermediate", last.columns},
               {"fused", layout.is_fused()},
               {"gate", scheme_to_json(layout.matrix_of(kGate).scheme)},
               {"up", scheme_to_json(layout.matrix_of(kUp).scheme)},
               {"down", scheme_to_json(last.scheme)}};
  if (!layout.function.is_plain()) json["function"] = function_to_json(layout.function);
  return json;
}

BlockLayout parse_kind(const Json& json, int version) {
  const LayOut lay_out = version == v1::kVersion ? v1::lay_out : v2::lay_out;
  const auto size = [&](const char* key) { return integer_at(json, key, 1, kMaxRows); };
  if (json.contains("linear")) {
    require_known_keys(json, {"rows", "columns", "linear"});
    return BlockLayout::dense(parse_scheme(json, "linear"), size("rows"), size("columns"), lay_out);
  }
  require_known_keys(json, {"hidden", "intermediate", "fused", "gate", "up", "down", "function"});
  const ExpertFunction function =
      json.contains("function")
          ? in_context("function", [&] { return parse_function(object_at(json, "function")); })
          : ExpertFunction();
  return BlockLayout::expert(
      {parse_scheme(json, "gate"), parse_scheme(json, "up"), parse_scheme(json, "down")},
      size("hidden"), size("intermediate"), boolean_at(json, "fused"), function, lay_out);
}

}  // namespace

KindTable::KindTable(const Json& parent) {
  const auto version = static_cast<int>(integer_at(parent, "format_version", 1, INT32_MAX));
  if (version > v2::kVersion) {
    fail("format_version: found ", version, ", expected at most ", v2::kVersion,
         ": a newer moeq wrote this checkpoint");
  }
  const Json& kinds = member(parent, "kinds");
  if (!kinds.is_array() || kinds.empty())
    fail("kinds: found ", excerpt(kinds), ", expected a list");
  for (const Json& kind : kinds) {
    kinds_.push_back(in_context(concat("kinds[", kinds_.size(), "]"),
                                [&] { return parse_kind(kind, version); }));
  }
  if (this->version() > version) {
    fail("format_version: found ", version, ", expected ", this->version(), " for these kinds");
  }
}

int KindTable::version() const {
  int version = v1::kVersion;
  for (const BlockLayout& kind : kinds_) version = std::max(version, lowest_version(kind));
  return version;
}

int64_t KindTable::add(const BlockLayout& layout) {
  const int64_t index = std::ranges::find(kinds_, layout) - kinds_.begin();
  if (index == std::ssize(kinds_)) kinds_.push_back(layout);
  return index;
}

Json KindTable::to_json() const {
  Json json = Json::array();
  for (const BlockLayout& kind : kinds_) json.push_back(kind_to_json(kind));
  return json;
}

std::vector<int64_t> KindTable::indices_at(const Json& parent, const std::string& key,
                                           int count) const {
  const int64_t last = std::ssize(kinds_) - 1;
  auto indices = member(parent, key).is_array()
                     ? integers_at(parent, key, 0, last)
                     : std::vector(count, integer_at(parent, key, 0, last));
  if (std::ssize(indices) != count)
    fail(key, ": found ", indices.size(), " kinds, expected ", count);
  return indices;
}

std::vector<BlockLayout> KindTable::at(const Json& parent, const std::string& key,
                                       int count) const {
  std::vector<BlockLayout> layouts(count);
  std::ranges::transform(indices_at(parent, key, count), layouts.begin(),
                         [&](int64_t index) { return kinds_[index]; });
  return layouts;
}

Json compact(const std::vector<int64_t>& indices) {
  const bool all_equal = std::ranges::count(indices, indices.front()) == std::ssize(indices);
  return all_equal ? Json(indices.front()) : Json(indices);
}

}  // namespace moeq::packed
