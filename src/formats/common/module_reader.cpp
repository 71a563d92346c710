#include "formats/common/module_reader.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace moeq {
namespace {

void append(StoredBlock& block, StoredMatrix matrix) {
  block.matrices.push_back(std::move(matrix.source));
  std::ranges::move(matrix.tensors, std::back_inserter(block.tensors));
}

}  // namespace

std::array<Module, 3> ModuleReader::find_expert(int layer, int expert) const {
  const ModelShape& shape = folder_.shape;
  const int64_t size = shape.intermediate;
  const auto separate = [&](const std::string& prefix, const ProjectionNames& names) {
    return std::array{Module{prefix + names[kGate], size, shape.hidden},
                      Module{prefix + names[kUp], size, shape.hidden},
                      Module{prefix + names[kDown], shape.hidden, size}};
  };
  const auto fused = [&](const std::string& gate_up, const std::string& down) {
    return std::array{Module{gate_up, size, shape.hidden, shape.experts, expert, 2 * size, 0},
                      Module{gate_up, size, shape.hidden, shape.experts, expert, 2 * size, size},
                      Module{down, shape.hidden, size, shape.experts, expert, shape.hidden, 0}};
  };
  const auto stacked = [&](const std::string& prefix, const ProjectionNames& names) {
    std::array modules = separate(prefix, names);
    for (Module& module : modules) {
      module.slices = shape.experts;
      module.slice = expert;
      module.slice_rows = module.rows;
    }
    return modules;
  };
  const auto is_present = [&](const Module& module) {
    return store().contains(module.name) ||
           !store().names_starting_with(module.name + ".weight").empty();
  };

  std::vector<std::array<Module, 3>> found;
  for (const char* moe : {".mlp", ".block_sparse_moe"}) {
    const std::string prefix = layer_name(layer) + moe;
    const std::string all = prefix + ".experts.";
    const std::string own = concat(all, expert, ".");
    const std::array apart = stacked(all, kPlainProjections);
    const std::array together = fused(all + "gate_up_proj", all + "down_proj");
    // These two have their down in common.
    const bool is_apart = is_present(apart[kGate]) || is_present(apart[kUp]);
    if (is_apart && is_present(together[kGate])) found.push_back(together);
    for (const auto& naming : {separate(own, kPlainProjections), separate(own, kMixtralProjections),
                               is_apart ? apart : together, stacked(all, kMixtralProjections),
                               fused(prefix + ".input_linear", prefix + ".output_linear")}) {
      if (std::ranges::any_of(naming, is_present)) found.push_back(naming);
    }
  }
  if (found.size() > 1) {
    fail(store().folder().string(), ": found expert ", expert, " both as ", found[0][0].name,
         " and as ", found[1][0].name, ", expected it once");
  }
  // If there is none, opening it under the usual name says what is missing.
  return found.empty() ? separate(shape.expert_name(layer, expert) + ".", shape.family->projections)
                       : found[0];
}

void ModuleReader::refuse_other_tensors(const std::string& module, const StoredBlock& block) const {
  for (const std::string& name : store().names_starting_with(module)) {
    const std::string_view rest = std::string_view(name).substr(module.size());
    // A dense layer's bias is added by its caller.
    const bool is_dense_bias = block.matrices.size() == 1 && rest == ".bias";
    const bool is_of_module =
        rest.starts_with('.') || rest == "_bias" || rest.starts_with("_scale");
    if (is_of_module && !is_dense_bias && !is_cache_scale(name) &&
        std::ranges::find(block.tensors, name) == block.tensors.end()) {
      fail(store().at(name).where(), ": moeq does not apply this tensor; expected only those of ",
           block.matrices.back().scheme.describe());
    }
  }
}

StoredBlock ModuleReader::expert(int layer, int expert) const {
  const std::array<Module, 3> modules = find_expert(layer, expert);
  StoredBlock block;
  for (const Module& module : modules) append(block, open(module));
  for (const Module& module : modules) {
    refuse_other_tensors(module.slices > 0 ? module.name : parent_of(module.name), block);
  }
  if (expert == 0) {
    const std::string& name = modules[0].name;
    const auto extra = store().names_starting_with(
        concat(name.substr(0, name.find(".experts.")), ".experts.", folder_.shape.experts, "."));
    if (!extra.empty()) {
      fail(store().at(extra[0]).where(), ": found this expert, expected only the ",
           folder_.shape.experts, " that config.json declares");
    }
  }
  return block;
}

StoredBlock ModuleReader::linear(const std::string& module) const {
  StoredBlock block;
  append(block, open({module}));
  refuse_other_tensors(module, block);
  return block;
}

}  // namespace moeq
