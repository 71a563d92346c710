// The model families, and what config.json says of a model's experts.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "io/json.hpp"

namespace moeq {

using ProjectionNames = std::array<const char*, 3>;
inline constexpr ProjectionNames kPlainProjections = {"gate_proj", "up_proj", "down_proj"};
inline constexpr ProjectionNames kMixtralProjections = {"w1", "w3", "w2"};

struct Family {
  const char* model_type;
  const char* moe;     // The name of a layer's module with the router and the experts.
  const char* router;  // The router's name in that module.
  ProjectionNames projections;
  std::vector<std::string> experts_keys;  // Any one of them.
  const char* size_key;
  bool (*is_sparse)(const Json& config, int layer, int layers);
};

struct ModelShape {
  explicit ModelShape(const Json& config);

  // Refuses a layer without experts.
  void require_sparse(int layer) const;
  [[nodiscard]] bool is_sparse(int layer) const;
  [[nodiscard]] bool is_ernie() const {
    return std::string_view(family->model_type) == "ernie4_5_moe";
  }

  // "model.layers.3.mlp.experts.7"
  [[nodiscard]] std::string expert_name(int layer, int expert) const;
  [[nodiscard]] std::string moe_name(int layer) const;

  const Family* family;
  int layers;
  int experts;
  int64_t hidden;
  int64_t intermediate;
  std::vector<int> sparse_layers;
};

std::string layer_name(int layer);

// A dotted name without its last part, and that part.
inline std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }
inline std::string leaf_of(const std::string& name) { return name.substr(name.rfind('.') + 1); }

// The number in "model.layers.N.", or -1.
int layer_of(const std::string& name);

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

}  // namespace moeq
