#include "formats/packed/layer_text.hpp"

#include <algorithm>

#include "formats/packed/v1_kinds.hpp"

namespace moeq {

// Released state dicts hold this text, and are compared by it.
std::string serialize(const LayerLayout& layout) {
  v1::KindTable table;
  for (const BlockLayout& kind : layout.kinds()) table.add(kind);
  std::vector<int64_t> indices(layout.experts());
  std::ranges::transform(layout.addresses(), indices.begin(), &ExpertAddress::kind);
  return Json{{"format_version", v1::kVersion}, {"kinds", table.to_json()},
              {"count", layout.experts()},      {"slots", layout.slots()},
              {"ranks", layout.ranks()},        {"blocks", v1::compact(indices)}}
      .dump();
}

LayerLayout parse_layer_layout(const std::string& text) {
  const Json json = parse_json_object(text);
  integer_at(json, "format_version", v1::kVersion, v1::kVersion);
  const auto count = [&](const char* key, int least, int most) {
    return static_cast<int>(integer_at(json, key, least, most));
  };
  const v1::KindTable table(json);
  const bool is_share = count("slots", 0, kMaxExperts) > 0;
  return {table.kinds(), table.indices_at(json, "blocks", count("count", 1, kMaxExperts)),
          is_share ? std::optional(count("ranks", 1, kMaxSlotsOfAllRanks)) : std::nullopt};
}

}  // namespace moeq
