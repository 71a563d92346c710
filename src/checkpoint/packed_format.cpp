#include "checkpoint/packed_format.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace moeq {
namespace {

// In the order of their enums.
const std::vector<std::string> kWeightNames = {"int4", "int8", "fp8", "bf16", "fp16"};
const std::vector<std::string> kScaleNames = {"bf16", "fp16", "fp32"};
const std::vector<std::string> kActivationNames = {"unquantized", "int8", "fp8"};
const std::vector<std::string> kScalingNames = {"token", "group", "static"};
// In the place of "group".
constexpr const char* kPowerOfTwoScaling = "group-ue8m0";

Json scheme_to_json(const Scheme& scheme) {
  const auto name = [](const auto& names, auto value) {
    return names.at(static_cast<std::size_t>(value));
  };
  return {{"weights", name(kWeightNames, scheme.weights)},
          {"group_size", scheme.group_size},
          {"group_rows", scheme.group_rows},
          {"scale_type", name(kScaleNames, scheme.scale_type)},
          {"zero_points", scheme.zero_points},
          {"reordered", scheme.reordered},
          {"activations", name(kActivationNames, scheme.activations)},
          {"activation_scaling",
           scheme.power_of_two_scales ? kPowerOfTwoScaling : name(kScalingNames, scheme.scaling)},
          {"hadamard_block", scheme.hadamard_block}};
}

// Nothing has a default: what is not recorded is not guessed.
Scheme parse_scheme(const Json& parent, const std::string& key) {
  const Json& json = object_at(parent, key);
  return in_context(key, [&] {
    require_known_keys(json, {"weights", "group_size", "group_rows", "scale_type", "zero_points",
                              "reordered", "activations", "activation_scaling", "hadamard_block"});
    const bool power_of_two = member(json, "activation_scaling") == kPowerOfTwoScaling;
    return Scheme{.weights = static_cast<WeightType>(choice_at(json, "weights", kWeightNames)),
                  .group_size = static_cast<int>(integer_at(json, "group_size", 0, kMaxColumns)),
                  .group_rows = static_cast<int>(integer_at(json, "group_rows", 0, kMaxRows)),
                  .scale_type = static_cast<DType>(choice_at(json, "scale_type", kScaleNames)),
                  .zero_points = boolean_at(json, "zero_points"),
                  .reordered = boolean_at(json, "reordered"),
                  .activations =
                      static_cast<ActivationType>(choice_at(json, "activations", kActivationNames)),
                  .scaling = power_of_two ? ActivationScaling::PerGroup
                                          : static_cast<ActivationScaling>(choice_at(
                                                json, "activation_scaling", kScalingNames)),
                  .hadamard_block =
                      static_cast<int>(integer_at(json, "hadamard_block", 1, kMaxHadamardBlock)),
                  .power_of_two_scales = power_of_two};
  });
}

Json kind_to_json(const BlockLayout& layout) {
  const MatrixLayout& last = layout.last();
  if (layout.is_dense()) {
    return {
        {"rows", last.rows}, {"columns", last.columns}, {"linear", scheme_to_json(last.scheme)}};
  }
  return {{"hidden", last.rows},
          {"intermediate", last.columns},
          {"fused", layout.is_fused()},
          {"gate", scheme_to_json(layout.matrix_of(kGate).scheme)},
          {"up", scheme_to_json(layout.matrix_of(kUp).scheme)},
          {"down", scheme_to_json(last.scheme)}};
}

BlockLayout parse_kind(const Json& json) {
  const auto size = [&](const char* key) { return integer_at(json, key, 1, kMaxRows); };
  if (json.contains("linear")) {
    require_known_keys(json, {"rows", "columns", "linear"});
    return BlockLayout::dense(parse_scheme(json, "linear"), size("rows"), size("columns"));
  }
  require_known_keys(json, {"hidden", "intermediate", "fused", "gate", "up", "down"});
  return BlockLayout::expert(
      {parse_scheme(json, "gate"), parse_scheme(json, "up"), parse_scheme(json, "down")},
      size("hidden"), size("intermediate"), boolean_at(json, "fused"));
}

}  // namespace

KindTable::KindTable(const Json& parent) {
  const Json& kinds = member(parent, "kinds");
  if (!kinds.is_array() || kinds.empty())
    fail("kinds: found ", excerpt(kinds), ", expected a list");
  for (const Json& kind : kinds) {
    kinds_.push_back(
        in_context(concat("kinds[", kinds_.size(), "]"), [&] { return parse_kind(kind); }));
  }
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

std::vector<BlockLayout> KindTable::at(const Json& parent, const std::string& key,
                                       int count) const {
  const int64_t last = std::ssize(kinds_) - 1;
  const auto indices = member(parent, key).is_array()
                           ? integers_at(parent, key, 0, last)
                           : std::vector(count, integer_at(parent, key, 0, last));
  if (std::ssize(indices) != count)
    fail(key, ": found ", indices.size(), " kinds, expected ", count);
  std::vector<BlockLayout> layouts(count);
  std::ranges::transform(indices, layouts.begin(), [&](int64_t index) { return kinds_[index]; });
  return layouts;
}

Json compact(const std::vector<int64_t>& indices) {
  const bool all_equal = std::ranges::count(indices, indices.front()) == std::ssize(indices);
  return all_equal ? Json(indices.front()) : Json(indices);
}

std::string serialize(const LayerLayout& layout) {
  KindTable table;
  std::vector<int64_t> indices(layout.experts());
  for (int expert = 0; expert < layout.experts(); ++expert)
    indices[expert] = table.add(layout.block(expert));
  return Json{{"format_version", kFormatVersion}, {"kinds", table.to_json()},
              {"count", layout.experts()},        {"slots", layout.slots()},
              {"ranks", layout.ranks()},          {"blocks", compact(indices)}}
      .dump();
}

LayerLayout parse_layer_layout(const std::string& text) {
  const Json json = parse_json_object(text);
  integer_at(json, "format_version", kFormatVersion, kFormatVersion);
  const auto count = [&](const char* key, int least, int most) {
    return static_cast<int>(integer_at(json, key, least, most));
  };
  const LayerLayout layout(KindTable(json).at(json, "blocks", count("count", 1, kMaxExperts)));
  const int slots = count("slots", 0, kMaxExperts);
  return slots == 0 ? layout : layout.in_slots(slots, count("ranks", 1, kMaxSlotsOfAllRanks));
}

}  // namespace moeq
