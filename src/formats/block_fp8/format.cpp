#include "formats/block_fp8/format.hpp"

#include "formats/block_fp8/reader.hpp"
#include "formats/floats/format.hpp"

namespace moeq {
namespace {

// The same method without blocks.
class TensorFp8Reader final : public ModuleReader {
 public:
  TensorFp8Reader(const Folder& folder, const Json& settings)
      : ModuleReader(folder),
        is_static_(choice_at(settings, "activation_scheme", {"dynamic", "static"}, "dynamic") ==
                   1) {}

  [[nodiscard]] std::string format() const override { return "fp8"; }

 private:
  [[nodiscard]] StoredMatrix open(const Module& module) const override {
    if (!store().at(module.weight(store())).is(DType::Float8)) {
      return open_unquantized(store(), module);
    }
    return open_tensor_fp8(store(), module,
                           is_static_ ? ActivationScaling::Static : ActivationScaling::PerToken);
  }

  bool is_static_;
};

std::unique_ptr<Reader> open_fp8(const Folder& folder, const Json& settings) {
  // The scripts that cast such a model to bf16 leave its config as it was.
  const auto is_quantized = [](const StoredTensor& tensor) {
    return tensor.type.starts_with("F8") || leaf_of(tensor.name).starts_with("weight_");
  };
  if (!folder.store.has_any(is_quantized)) return open_floats(folder);
  choice_at(settings, "fmt", {"e4m3"}, "e4m3");
  const auto has_blocks = [](const StoredTensor& tensor) {
    return tensor.name.ends_with("_scale_inv");
  };
  if (member(settings, "weight_block_size").is_null() && !folder.store.has_any(has_blocks)) {
    return std::make_unique<TensorFp8Reader>(folder, settings);
  }
  choice_at(settings, "activation_scheme", {"dynamic"}, "dynamic");
  if (member(settings, "weight_block_size") != Json{128, 128}) {
    fail("weight_block_size: found ", excerpt(member(settings, "weight_block_size")),
         ", expected [128, 128]");
  }
  return std::make_unique<BlockFp8Reader>(folder, settings);
}

}  // namespace

Format block_fp8_format() {
  return {.method = "fp8", .open = [](const Folder& folder, const Request&) {
            return folder.with_settings(
                [&](const Json& settings) { return open_fp8(folder, settings); });
          }};
}

}  // namespace moeq
