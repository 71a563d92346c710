#include "formats/common/module_reader.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "quant/matrix_views.hpp"

namespace moeq {
namespace {

void append(StoredBlock& block, StoredMatrix matrix) {
  block.matrices.push_back(std::move(matrix.source));
  std::ranges::move(matrix.tensors, std::back_inserter(block.tensors));
}

// A fused tensor's shape tells unless it is square, and the two cannot both be.
bool is_transposed(const TensorStore& store, const std::array<Module, 3>& modules, Fusion fusion) {
  if (fusion != Fusion::Either) return fusion != Fusion::Plain;
  return std::ranges::any_of(modules, [&](const Module& module) {
    const std::string weight = module.weight(store);
    return module.columns != module.slice_rows && store.contains(weight) &&
           store.at(weight).shape == Shape{module.slices, module.columns, module.slice_rows};
  });
}

std::vector<int64_t> every_other(int64_t first, int64_t count) {
  std::vector<int64_t> rows(count);
  for (int64_t i = 0; i < count; ++i) rows[i] = first + (2 * i);
  return rows;
}

}  // namespace

std::array<Module, 3> ModuleReader::find_expert(int layer, int expert) const {
  const ModelShape& shape = folder_.shape;
  const int64_t size = shape.intermediate;
  const auto separate = [&](const std::string& prefix, const ProjectionNames& names) {
    const Projection gate = shape.functions.at(layer).has_gate ? kGate : kUp;
    return std::array{Module{prefix + names[gate], size, shape.hidden},
                      Module{prefix + names[kUp], size, shape.hidden},
                      Module{prefix + names[kDown], shape.hidden, size}};
  };
  const auto fused = [&](const std::string& gate_up, const std::string& down) {
    std::array modules{Module{gate_up, size, shape.hidden, shape.experts, expert, 2 * size, 0},
                       Module{gate_up, size, shape.hidden, shape.experts, expert, 2 * size, size},
                       Module{down, shape.hidden, size, shape.experts, expert, shape.hidden, 0}};
    const bool transposed = is_transposed(store(), modules, shape.family->fusion);
    for (Module& module : modules) module.is_transposed = transposed;
    return modules;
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
    return store().contains(module.name) || store().contains(module.name + "_blocks") ||
           store().contains(module.tensor("qweight")) ||
           !store().names_starting_with(module.name + ".weight").empty();
  };

  std::vector<std::array<Module, 3>> found;
  for (const std::string& moe :
       std::set<std::string>{".mlp", ".block_sparse_moe", shape.moe_suffix}) {
    const std::string prefix = shape.layer_name(layer) + moe;
    const std::string all = prefix + ".experts.";
    const std::string own = concat(all, expert, ".");
    const std::array apart = stacked(all, kPlainProjections);
    const std::array together = fused(all + "gate_up_proj", all + "down_proj");
    // These two have their down in common.
    const bool is_apart = is_present(apart[kGate]) || is_present(apart[kUp]);
    if (is_apart && is_present(together[kGate])) found.push_back(together);
    if (moe == ".moe" && is_present({prefix + ".gate_proj"})) {
      found.push_back(stacked(prefix + ".", kPlainProjections));
    }
    for (const auto& naming : {fused(all + "fc1", all + "fc2"), separate(own, kPlainProjections),
                               separate(own, kMixtralProjections), is_apart ? apart : together,
                               stacked(all, kMixtralProjections),
                               fused(prefix + ".input_linear", prefix + ".output_linear")}) {
      if (std::ranges::any_of(naming, is_present)) found.push_back(naming);
    }
  }
  if (found.size() > 1) {
    fail(store().folder().string(), ": found expert ", expert, " both as ", found[0][0].name,
         " and as ", found[1][0].name, ", expected it once");
  }
  // If there is none, opening it under the usual name says what is missing.
  return found.empty() ? separate(shape.expert_name(layer, expert) + ".", shape.projections)
                       : found[0];
}

void ModuleReader::refuse_other_tensors(const std::string& module, const StoredBlock& block) const {
  for (const std::string& name : store().names_starting_with(module)) {
    const std::string_view rest = std::string_view(name).substr(module.size());
    // A dense layer's bias is added by its caller.
    const bool is_dense_bias = block.matrices.size() == 1 && rest == ".bias";
    const bool is_of_module =
        rest.starts_with('.') || rest == "_bias" || rest == "_blocks" || rest.starts_with("_scale");
    if (is_of_module && !is_dense_bias && !is_cache_scale(name) &&
        std::ranges::find(block.tensors, name) == block.tensors.end()) {
      fail(store().at(name).where(), ": moeq does not apply this tensor; expected only those of ",
           block.matrices.back().scheme.describe());
    }
  }
}

void ModuleReader::open_biases(const std::array<Module, 3>& modules, bool is_interleaved,
                               StoredBlock& block) const {
  std::array<const StoredTensor*, 3> tensors{};
  for (const Projection projection : kProjections) {
    const Module& module = modules[projection];
    const bool is_fused = module.slices > 0;
    const StoredTensor& tensor =
        store().at(is_fused ? module.name + "_bias" : module.tensor("bias"));
    tensor.require_dtype(kFloatTypes);
    tensor.require_shape(is_fused ? module.shape_with({}) : Shape{module.rows});
    tensors[projection] = &tensor;
    block.tensors.push_back(tensor.name);
  }
  block.read_biases = [modules, tensors, is_interleaved] {
    std::vector<float> biases;
    for (const Projection projection : kProjections) {
      const Module& module = modules[projection];
      const StoredTensor& tensor = *tensors[projection];
      const int64_t count = tensor.shape.back();
      const std::vector<float> slice = tensor.read_floats(module.slice * count, count);
      const bool alternates = is_interleaved && projection != kDown;
      for (int64_t row = 0; row < module.rows; ++row) {
        const float bias = slice[alternates ? (2 * row) + projection : module.first_row + row];
        if (!std::isfinite(bias))
          fail(tensor.where(), ": found ", bias, ", expected finite biases");
        biases.push_back(bias);
      }
    }
    return biases;
  };
}

StoredBlock ModuleReader::expert(int layer, int expert) const {
  const std::array<Module, 3> modules = find_expert(layer, expert);
  StoredBlock block{.function = folder_.shape.functions.at(layer)};
  const bool is_interleaved =
      folder_.shape.family->fusion == Fusion::Interleaved && modules[kUp].first_row > 0;
  if (is_interleaved) {
    Module both = modules[kGate];
    both.rows = both.slice_rows;
    StoredMatrix matrix = open(both);
    for (const int64_t first : {0, 1}) {
      append(block,
             {select_rows(matrix.source, every_other(first, both.rows / 2)), matrix.tensors});
    }
    append(block, open(modules[kDown]));
  } else {
    for (const Module& module : modules) append(block, open(module));
  }
  if (!block.function.has_gate && modules[kUp].first_row > 0) {
    fail(store().folder().string(), ": found ", modules[kUp].name,
         ", expected experts without a gate");
  }
  if (block.function.has_biases) open_biases(modules, is_interleaved, block);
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
