#include "formats/packed/layer_text.hpp"

#include <algorithm>

#include "formats/packed/kinds.hpp"

namespace moeq {

// Released state dicts hold this text, and are compared by it.
std::string serialize(const LayerLayout& layout) {
  packed::KindTable table;
  for (const BlockLayout& kind : layout.kinds()) table.add(kind);
  std::vector<int64_t> indices(layout.experts());
  std::ranges::transform(layout.addresses(), indices.begin(), &ExpertAddress::kind);
  Json json{{"format_version", table.version()}, {"kinds", table.to_json()},
            {"count", layout.experts()},         {"slots", layout.slots()},
            {"ranks", layout.ranks()},           {"blocks", packed::compact(indices)}};
  if (layout.shared_experts() > 0) json["shared"] = layout.shared_experts();
  return json.dump();
}

LayerLayout parse_layer_layout(const std::string& text) {
  const Json json = parse_json_object(text);
  const auto count = [&](const char* key, int least, int most) {
    return static_cast<int>(integer_at(json, key, least, most));
  };
  const packed::KindTable table(json);
  const bool is_share = count("slots", 0, kMaxExperts) > 0;
  return LayerLayout(
             table.kinds(), table.indices_at(json, "blocks", count("count", 1, kMaxExperts)),
             is_share ? std::optional(count("ranks", 1, kMaxSlotsOfAllRanks)) : std::nullopt)
      .with_shared(json.contains("shared") ? count("shared", 0, kMaxExperts) : 0);
}

}  // namespace moeq
