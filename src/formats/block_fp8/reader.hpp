#pragma once

#include "formats/common/module_reader.hpp"
#include "quant/recipe.hpp"

namespace moeq {

inline StoredMatrix open_tensor_fp8(const TensorStore& store, const Module& module,
                                    ActivationScaling scaling) {
  const Scheme scheme{.weights = WeightType::Fp8,
                      .group_rows = 0,
                      .activations = ActivationType::Fp8,
                      .scaling = scaling};
  return open_quantized(store, module,
                        {.scheme = scheme,
                         .codes = module.weight(store),
                         .scales = module.tensor("weight_scale"),
                         .input_scale = module.tensor("input_scale")});
}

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

}  // namespace moeq
