#include "moe/inspection.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "cpu/kernels.hpp"
#include "cuda/families.hpp"

namespace moeq {
namespace {

// Null if there is no GPU that moeq runs on.
const cuda::KernelFamily* family_of_first_gpu() {
  try {
    return &cuda::family_for(0);
  } catch (const Error&) {
    return nullptr;
  }
}

Json kernels_of(const Scheme& scheme, const cuda::KernelFamily* own) {
  if (scheme.weights == WeightType::Float32) {
    return {{"gpu", "does not run until quantized"}, {"cpu", "does not run until quantized"}};
  }
  const cpu::Kernels kernels = cpu::best_kernels();
  const bool integers = cpu::multiplies_integers(scheme, kernels);
  const std::string on_cpu = concat(cpu::name_of(kernels), integers ? " int8" : " float",
                                    integers && scheme.activations != ActivationType::Int8
                                        ? "; activations become sums of int8 terms"
                                        : ", as declared");
  const MatrixLayout matrix = lay_out_newest(scheme, kTileRows, kMaxHadamardBlock, false);
  Json found = {{"cpu", on_cpu}};
  for (const cuda::KernelFamily& family : cuda::kernel_families()) {
    found[family.name] = concat(name_of(family.operand_of(matrix)), " tensor cores");
  }
  found["gpu"] = found[own != nullptr ? own->name : cuda::kernel_families().front().name];
  return found;
}

class Inspector {
 public:
  Inspector(const Model& model, const cuda::KernelFamily* family)
      : model_(model), family_(family) {}

  Json report() {
    const ModelShape& shape = model_.shape();
    const Inventory inventory = model_.inventory();
    Json layers = Json::array();
    std::set<std::string> expert_tensors;
    for (const int layer : shape.sparse_layers)
      layers.push_back(describe_layer(layer, expert_tensors));
    Json linears = Json::object();
    std::set<std::string> linear_tensors;
    std::vector<std::string> modules = inventory.linears;
    std::ranges::copy(inventory.draft_linears, std::back_inserter(modules));
    for (const std::string& module : modules) {
      const StoredBlock block = model_.linear(module);
      linears[module] = name_of(block.matrices[0].scheme);
      linear_tensors.insert(block.tensors.begin(), block.tensors.end());
    }
    const std::optional<int> version = model_.reader().format_version();
    return {{"format", model_.reader().format()},
            {"format_version", version ? Json(*version) : Json()},
            {"model_type", shape.family->model_type},
            {"num_layers", shape.layers},
            {"num_experts", shape.experts},
            {"hidden_size", shape.hidden},
            {"expert_size", shape.intermediate},
            {"layers", layers},
            {"linears", linears},
            {"kernels", kernels_},
            {"gpu_family", family_ != nullptr ? Json(family_->name) : Json()},
            {"notes", model_.reader().notes()},
            {"bytes",
             {{"experts", bytes_of(expert_tensors)},
              {"quantized_linears", bytes_of(linear_tensors)},
              {"other", bytes_of(inventory.tensors)}}},
            {"unmatched_patterns", model_.unmatched_patterns()}};
  }

 private:
  std::string name_of(const Scheme& scheme) {
    std::string name = scheme.describe();
    if (!kernels_.contains(name)) kernels_[name] = kernels_of(scheme, family_);
    return name;
  }

  template <class Names>
  [[nodiscard]] int64_t bytes_of(const Names& tensors) const {
    int64_t bytes = 0;
    for (const std::string& name : tensors) bytes += model_.folder().store.at(name).bytes;
    return bytes;
  }

  // Experts are grouped by their schemes, the largest group first.
  Json describe_layer(int layer, std::set<std::string>& tensors) {
    std::map<Json, std::vector<int>> experts_of;
    for (int expert = 0; expert < model_.shape().experts; ++expert) {
      const StoredBlock block = model_.expert(layer, expert);
      tensors.insert(block.tensors.begin(), block.tensors.end());
      experts_of[{{"gate", name_of(block.matrices[kGate].scheme)},
                  {"up", name_of(block.matrices[kUp].scheme)},
                  {"down", name_of(block.matrices[kDown].scheme)},
                  {"hadamard_block", block.matrices[kDown].scheme.hadamard_block}}]
          .push_back(expert);
    }
    std::vector<Json> groups;
    for (const auto& [schemes, experts] : experts_of)
      groups.emplace_back(schemes)["experts"] = experts;
    std::ranges::sort(groups, {}, [](const Json& group) {
      return std::pair(-std::ssize(group["experts"]), group["experts"][0].get<int>());
    });
    Json result = {{"layer", layer}, {"groups", groups}};
    if (const ExpertFunction& function = model_.shape().functions[layer]; !function.is_plain()) {
      result["function"] = function.describe();
    }
    return result;
  }

  const Model& model_;
  const cuda::KernelFamily* family_;
  Json kernels_ = Json::object();
};

}  // namespace

Json inspect(const Model& model) { return Inspector(model, family_of_first_gpu()).report(); }

Json inspect(const WritePlan& plan) {
  const Json all = Inspector(plan.model, nullptr).report();
  return {{"layers", all["layers"]},
          {"linears", all["linears"]},
          {"model_type", all["model_type"]},
          {"weighs_input", plan.model.shape().functions.back().weighs_input},
          {"serve_command", plan.planned.serve_command},
          {"bytes", plan.tensor_bytes()},
          {"bits_per_weight", plan.bits_per_weight()},
          {"warnings", plan.planned.warnings}};
}

ExpertSummary summarize_experts(const Model& model) {
  const ModelShape& shape = model.shape();
  ExpertSummary summary{.weights = shape.expert_weights()};
  std::set<std::string> tensors;
  std::set<std::string> unrotated;
  for (const int layer : shape.sparse_layers) {
    for (int expert = 0; expert < shape.experts; ++expert) {
      const StoredBlock block = model.expert(layer, expert);
      tensors.insert(block.tensors.begin(), block.tensors.end());
      if (unrotated.empty()) summary.scheme = block.matrices[kDown].scheme.describe();
      for (const MatrixSource& matrix : block.matrices) {
        Scheme scheme = matrix.scheme;
        scheme.hadamard_block = 1;
        unrotated.insert(scheme.describe());
      }
    }
  }
  for (const std::string& name : tensors) summary.bytes += model.folder().store.at(name).bytes;
  if (unrotated.size() > 1) summary.scheme.reset();
  return summary;
}

}  // namespace moeq
