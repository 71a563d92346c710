#include "formats/modelopt/format.hpp"

#include "formats/block_fp8/reader.hpp"
#include "formats/common/fp4_matrix.hpp"

namespace moeq {
namespace {

// Older exports have their settings only here.
constexpr const char* kModeloptFile = "hf_quant_config.json";

// Its lists of excluded modules have changed their syntax, so the tensors decide.
class ModelOptReader final : public ModuleReader {
 public:
  ModelOptReader(const Folder& folder, const Json& settings)
      : ModuleReader(folder), algorithm_(string_at(settings, "quant_algo")) {
    choice_at(settings, "quant_algo", {"NVFP4", "W4A16_NVFP4", "FP8", "MIXED_PRECISION"});
  }

  [[nodiscard]] std::string format() const override { return "modelopt"; }
  [[nodiscard]] std::vector<std::string> notes() const override {
    return algorithm_ == "NVFP4" ? std::vector<std::string>{kFp4ActivationsNote} : Reader::notes();
  }

 private:
  [[nodiscard]] StoredMatrix open(const Module& module) const override {
    const StoredTensor& weight = store().at(module.weight(store()));
    if (weight.is(DType::Float8))
      return open_tensor_fp8(store(), module, ActivationScaling::Static);
    if (!weight.is(DType::UInt8)) return open_unquantized(store(), module);
    return open_fp4(store(), module,
                    {.codes = weight.name,
                     .scales = module.tensor("weight_scale"),
                     .tensor_scale = module.tensor("weight_scale_2"),
                     .input_scale = module.tensor("input_scale")});
  }

  std::string algorithm_;
};

// TensorRT-LLM's W4AFP8 has the same file, and other tensors.
bool has_modelopt_file_alone(const Folder& folder) {
  const auto is_own = [](const StoredTensor& tensor) {
    return leaf_of(tensor.name) == "weight_scale";
  };
  return folder.settings().is_null() && exists(folder.store.folder() / kModeloptFile) &&
         folder.store.has_any(is_own);
}

std::unique_ptr<Reader> open_modelopt(const Folder& folder, const Request& /*request*/) {
  const auto open_with = [&](const Json& settings) -> std::unique_ptr<Reader> {
    const Json& inner = member(settings, "quantization");
    return std::make_unique<ModelOptReader>(folder, inner.is_object() ? inner : settings);
  };
  if (!folder.settings().is_null()) return folder.with_settings(open_with);
  const Path path = folder.store.folder() / kModeloptFile;
  const Json json = read_json_object(path);
  return in_context(path.string(), [&] { return open_with(json); });
}

}  // namespace

Format modelopt_format() {
  return {.method = "modelopt",
          .recognizes = has_modelopt_file_alone,
          .open = open_modelopt,
          .settings_files = {kModeloptFile}};
}

}  // namespace moeq
