#include "formats/block_fp8/format.hpp"

#include "formats/block_fp8/reader.hpp"
#include "formats/floats/format.hpp"

namespace moeq {
namespace {

std::unique_ptr<Reader> open(const Folder& folder, const Json& settings) {
  // The scripts that cast such a model to bf16 leave its config as it was.
  const auto is_quantized = [](const StoredTensor& tensor) {
    return tensor.type.starts_with("F8") || leaf_of(tensor.name).starts_with("weight_");
  };
  if (!folder.store.has_any(is_quantized)) return open_floats(folder);
  choice_at(settings, "fmt", {"e4m3"}, "e4m3");
  choice_at(settings, "activation_scheme", {"dynamic"}, "dynamic");
  if (member(settings, "weight_block_size") != Json{128, 128}) {
    fail("weight_block_size: found ", excerpt(member(settings, "weight_block_size")),
         ", expected [128, 128]");
  }
  return std::make_unique<BlockFp8Reader>(folder, settings);
}

}  // namespace

Format block_fp8_format() {
  return {
      .method = "fp8", .open = [](const Folder& folder, const Request&) {
        return folder.with_settings([&](const Json& settings) { return open(folder, settings); });
      }};
}

}  // namespace moeq
