// The names and the JSON of the packed format. What a released version calls a thing never changes.
#pragma once

#include <string>
#include <vector>

#include "layout/layer_layout.hpp"
#include "model/shape.hpp"

namespace moeq::packed {

// The key of a shard's metadata under which it repeats the quantization_config that it was written
// with. Blocks of two schemes can have the same size, and config.json can be another run's.
inline constexpr const char* kSettingsKey = "moeq:quantization_config";

// Before a tensor's name, the key of its sections' checksums, which stand in a row.
inline constexpr const char* kSectionsPrefix = "crc32c-sections:";
inline constexpr std::size_t kChecksumDigits = 8;

inline std::string packed_tensor_name(const std::string& module) { return module + ".packed"; }

// Without moeq, transformers only warns of a method that it does not know, and makes up random
// experts. An empty tensor under the name of a real parameter makes it stop with an error instead.
inline std::string guard_tensor_name(const ModelShape& shape) {
  const char* name = shape.moe_suffix == ".moe" ? ".down_proj.weight" : ".experts.down_proj";
  return shape.moe_name(shape.sparse_layers.front()) + name;
}

// The distinct block layouts of a checkpoint or a layer, which others refer to by index.
class KindTable {
 public:
  KindTable() = default;
  // From the keys "format_version" and "kinds".
  explicit KindTable(const Json& parent);

  [[nodiscard]] const std::vector<BlockLayout>& kinds() const { return kinds_; }
  int64_t add(const BlockLayout& layout);
  [[nodiscard]] int version() const;  // The lowest that holds all kinds.
  [[nodiscard]] Json to_json() const;

  // The key holds an index, or a list of `count` of them.
  [[nodiscard]] std::vector<BlockLayout> at(const Json& parent, const std::string& key,
                                            int count) const;
  [[nodiscard]] std::vector<int64_t> indices_at(const Json& parent, const std::string& key,
                                                int count) const;

 private:
  std::vector<BlockLayout> kinds_;
};

// One index if all are equal, and the list otherwise.
Json compact(const std::vector<int64_t>& indices);

}  // namespace moeq::packed
