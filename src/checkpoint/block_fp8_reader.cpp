#include "checkpoint/block_fp8_reader.hpp"

#include <algorithm>

#include "checkpoint/module_reader.hpp"
#include "core/error.hpp"
#include "quant/recipe.hpp"

namespace moeq {
namespace {

// The lists of excluded modules in these configs have no agreed syntax, so the tensors decide.
// Despite its name, weight_scale_inv multiplies.
class BlockFp8Reader : public ModuleReader {
 public:
  BlockFp8Reader(const Folder& folder, const Json& settings) : ModuleReader(folder) {
    scheme_.power_of_two_scales =
        choice_at(settings, "scale_fmt", {"float", "ue8m0"}, "float") == 1;
  }

  [[nodiscard]] std::string format() const override { return "fp8"; }

 protected:
  [[nodiscard]] StoredMatrix open(const Module& module) const override {
    const std::string weight = module.weight(store());
    if (!store().at(weight).is(DType::Float8)) return open_unquantized(store(), module);
    return open_quantized(store(), module,
                          {.scheme = scheme_, .codes = weight, .scales = weight + "_scale_inv"});
  }

 private:
  Scheme scheme_ = Recipe::named("fp8-block").scheme;
};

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

}  // namespace

std::unique_ptr<Reader> open_block_fp8(const Folder& folder, const Json& settings) {
  // The scripts that cast such a model to bf16 leave its config as it was.
  const auto is_quantized = [](const StoredTensor& tensor) {
    return tensor.type.starts_with("F8") || leaf_of(tensor.name).starts_with("weight_");
  };
  if (!folder.store.has_any(is_quantized)) return std::make_unique<ModuleReader>(folder);
  choice_at(settings, "fmt", {"e4m3"}, "e4m3");
  choice_at(settings, "activation_scheme", {"dynamic"}, "dynamic");
  if (member(settings, "weight_block_size") != Json{128, 128}) {
    fail("weight_block_size: found ", excerpt(member(settings, "weight_block_size")),
         ", expected [128, 128]");
  }
  return std::make_unique<BlockFp8Reader>(folder, settings);
}

std::unique_ptr<Reader> open_tensorrt_w4afp8(const Folder& folder, const Json& settings) {
  choice_at(settings, "moe_activation_scheme", {"static"}, "static");
  choice_at(settings, "linear_activation_scheme", {"dynamic"}, "dynamic");
  integer_at(settings, "group_size", 128, 128, 128);
  return std::make_unique<TensorRtReader>(folder, settings);
}

}  // namespace moeq
