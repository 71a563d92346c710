#include "formats/tensorrt/format.hpp"

#include "formats/block_fp8/reader.hpp"

namespace moeq {
namespace {

// TensorRT-LLM keeps its settings in a file of their own.
constexpr const char* kSettingsFile = "hf_quant_config.json";

class TensorRtReader final : public BlockFp8Reader {
 public:
  using BlockFp8Reader::BlockFp8Reader;

  [[nodiscard]] std::string format() const override { return "w4afp8"; }

 private:
  [[nodiscard]] StoredMatrix open(const Module& module) const override {
    const StoredTensor& weight = store().at(module.weight(store()));
    if (!weight.is(DType::Int8) && !weight.is(DType::UInt8)) return BlockFp8Reader::open(module);
    Storage storage{.scheme = Recipe::named("w4afp8").scheme,
                    .packing = Packing::Int8Pairs,
                    .codes = weight.name,
                    .scales = weight.name + "_scale_inv",
                    .input_scale = module.tensor("input_scale")};
    storage.scheme.scaling = ActivationScaling::Static;
    // The activation scales go by Mixtral's names, though the weights do not.
    for (const Projection projection : kProjections) {
      const std::string_view leaf = kPlainProjections[projection];
      if (module.name.ends_with(leaf) && !store().contains(storage.input_scale)) {
        storage.input_scale = concat(module.name.substr(0, module.name.size() - leaf.size()),
                                     kMixtralProjections[projection], ".input_scale");
      }
    }
    return open_quantized(store(), module, storage);
  }
};

std::unique_ptr<Reader> open_tensorrt_with(const Folder& folder, const Json& settings) {
  choice_at(settings, "moe_activation_scheme", {"static"}, "static");
  choice_at(settings, "linear_activation_scheme", {"dynamic"}, "dynamic");
  integer_at(settings, "group_size", 128, 128, 128);
  return std::make_unique<TensorRtReader>(folder, settings);
}

bool has_settings_file(const Folder& folder) {
  return folder.settings().is_null() && exists(folder.store.folder() / kSettingsFile);
}

std::unique_ptr<Reader> open_tensorrt(const Folder& folder, const Request& /*request*/) {
  if (!has_settings_file(folder)) {
    return folder.with_settings(
        [&](const Json& settings) { return open_tensorrt_with(folder, settings); });
  }
  const Path path = folder.store.folder() / kSettingsFile;
  const Json json = read_json_object(path);
  return in_context(path.string(), [&] {
    choice_at(object_at(json, "quantization"), "quant_algo", {"MIXED_PRECISION"});
    return open_tensorrt_with(folder, object_at(json, "quantization"));
  });
}

}  // namespace

Format tensorrt_format() {
  return {.method = "w4afp8",
          .recognizes = has_settings_file,
          .open = open_tensorrt,
          .settings_files = {kSettingsFile, "quant_cfg.json"}};
}

}  // namespace moeq
