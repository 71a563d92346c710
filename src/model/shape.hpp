// A model's experts: how many, how large, where, and what they compute.
#pragma once

#include "model/family.hpp"

namespace moeq {

struct ModelShape {
  explicit ModelShape(const Json& config);

  // Completes a shape whose family leaves that to the names of the tensors.
  void locate_experts(const std::vector<std::string>& tensors);

  // Refuses a layer without experts.
  void require_sparse(int layer) const;
  // Refuses a family of which only the experts are known.
  void require_architecture(const std::string& purpose) const;
  [[nodiscard]] bool is_sparse(int layer) const;
  [[nodiscard]] int64_t expert_weights() const;  // Of all routed experts.
  [[nodiscard]] bool is_ernie() const {
    return std::string_view(family->model_type) == "ernie4_5_moe";
  }

  // "model.layers.3.mlp.experts.7", and its parents.
  [[nodiscard]] std::string expert_name(int layer, int expert) const;
  [[nodiscard]] std::string moe_name(int layer) const;
  [[nodiscard]] std::string layer_name(int layer) const;
  // The number of the layer that a tensor or module lies in, or -1.
  [[nodiscard]] int layer_of(const std::string& name) const;

  const Family* family;
  int layers = 0;
  int experts = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  std::vector<ExpertFunction> functions;  // Of every layer.
  std::vector<int> sparse_layers;
  std::string layers_prefix = "model.layers.";
  std::string moe_suffix;
  ProjectionNames projections = kPlainProjections;

 private:
  void require_within_limits() const;
};

// A dotted name without its last part, and that part.
inline std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }
inline std::string leaf_of(const std::string& name) { return name.substr(name.rfind('.') + 1); }

void replace_first(std::string& name, std::string_view from, std::string_view to);

// One name for a tensor that files and transformers' modules spell in several ways.
std::string common_name(std::string name);

// Whether a tensor or module lies outside the model that runs, as the draft layers for multi-token
// prediction do under any name.
bool is_draft(const std::string& name, const ModelShape& shape);
// The same, but only if its name says so.
bool is_named_as_draft(const std::string& name, const ModelShape& shape);
bool declares_draft_layers(const Json& config);

// Whether a tensor serves a quantized KV cache. With a float cache it plays no part.
bool is_cache_scale(const std::string& name);

// Whether a module with a matrix is an nn.Linear, and not an embedding or a router.
bool is_linear_module(const std::string& module);

// Whether it is one of the attention, dense or shared-expert layers that may be quantized. Models
// read the weights of some other linear layers by themselves.
bool is_dense_layer(const std::string& module, const ModelShape& shape);

}  // namespace moeq
