#include "moe/saving.hpp"

#include <algorithm>

#include "convert/writer.hpp"
#include "core/error.hpp"
#include "formats/common/stored_matrix.hpp"
#include "moe/memory.hpp"
#include "routing/arguments.hpp"

namespace moeq {
namespace {

constexpr const char* kPacked = "moeq";

class HeldReader final : public Reader {
 public:
  HeldReader(const Folder& folder, const HeldLayers& layers) : folder_(folder), layers_(layers) {}

  [[nodiscard]] std::string format() const override { return kPacked; }

  [[nodiscard]] StoredBlock expert(int layer, int expert) const override {
    const ModelShape& shape = folder_.shape;
    const std::string name = shape.expert_name(layer, 0);
    const auto held = layers_.find(name);
    if (held == layers_.end()) fail("found no experts in layer ", layer, ", expected the config's");
    const LayerLayout& layout = held->second.layout;
    const Shape found = {layout.experts(), layout.inputs(), layout.intermediate()};
    const Shape expected = {shape.experts, shape.hidden, shape.intermediate};
    if (found != expected || layout.function() != shape.functions[layer]) {
      fail("layer ", layer, ": found experts of ", shape_text(found), " with ",
           layout.function().describe(), ", expected the config's ", shape_text(expected), " with ",
           shape.functions[layer].describe());
    }
    return open(name, held->second, expert);
  }

  [[nodiscard]] StoredBlock linear(const std::string& module) const override {
    if (const auto held = layers_.find(module); held != layers_.end()) {
      return open(module, held->second, 0);
    }
    StoredMatrix matrix = open_unquantized(folder_.store, {module});
    return {{std::move(matrix.source)}, std::move(matrix.tensors)};
  }

 private:
  static StoredBlock open(const std::string& name, const HeldLayer& held, int index) {
    const BlockLayout& layout = held.layout.block(index);
    const Device device = held.blocks.device;
    require(name.c_str(), held.blocks, device, {DType::UInt8}, {held.layout.bytes()});
    const std::byte* block = at_byte<std::byte>(held.blocks.data, held.layout.offset(index));
    return {.matrices = describe_block(layout, name, nullptr),
            .tensors = {name + ".weight"},
            .function = layout.function,
            .packed_layout = layout,
            .copy_packed = [device, block, bytes = layout.bytes](std::byte* target) {
              copy_with(device, target, block, bytes);
            }};
  }

  const Folder& folder_;
  const HeldLayers& layers_;
};

}  // namespace

void save_checkpoint(const Path& floats, const HeldLayers& layers, const Path& target,
                     std::optional<int64_t> shard_bytes) {
  CheckpointWriter writer({.source = floats,
                           .target = target,
                           .format = kPacked,
                           .shard_bytes = shard_bytes,
                           .open_reader = [&](const Folder& folder) {
                             return std::make_unique<HeldReader>(folder, layers);
                           }});
  writer.finish();
}

}  // namespace moeq
