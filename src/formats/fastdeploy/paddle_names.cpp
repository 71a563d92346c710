#include "formats/fastdeploy/paddle_names.hpp"

#include <algorithm>
#include <numeric>

#include "core/error.hpp"
#include "formats/fastdeploy/config.hpp"
#include "layout/layout.hpp"

namespace moeq {
namespace {

const std::map<std::string, std::vector<std::string>> kFused = {
    {"qkv_proj", {"q_proj", "k_proj", "v_proj"}}, {"up_gate_proj", {"gate_proj", "up_proj"}}};

std::string with_prefix(const std::string& name, std::string_view from, std::string_view to) {
  return name.starts_with(from) ? concat(to, name.substr(from.size())) : name;
}

bool is_transposed(const std::string& module) {
  return is_linear_module(module) || module.ends_with(".mlp.gate");
}

// Each member's share of the outputs.
std::vector<int64_t> shares(const std::string& leaf, const Json& config) {
  if (leaf != "qkv_proj") return {1, 1};
  const int64_t heads = integer_at(config, "num_attention_heads", 1, kMaxRows);
  const int64_t key_value_heads = integer_at(config, "num_key_value_heads", -1, kMaxRows, -1);
  const int64_t own = key_value_heads < 1 ? heads : key_value_heads;
  return {heads, own, own};
}

class Renamer {
 public:
  explicit Renamer(const Json& config) : config_(config) {}

  void add(const StoredTensor& tensor) {
    const std::string name = with_prefix(tensor.name, "ernie.", "model.");
    const std::string module = parent_of(name);
    const std::string kind = leaf_of(name);
    const bool is_expert = module.find(".experts.") != std::string::npos;
    const bool is_matrix = kind == "weight" || (kind == "quant_weight" && !is_expert);
    const auto fused = kFused.find(leaf_of(module));
    if (fused == kFused.end() || (is_expert && !is_matrix)) {
      const bool transposes = is_matrix && is_transposed(module) && !tensor.shape.empty();
      show(name, tensor, transposes ? tensor.transposed(0, tensor.shape.back()) : tensor);
      return;
    }
    const std::vector<int64_t> parts = shares(fused->first, config_);
    const int64_t total = std::accumulate(parts.begin(), parts.end(), int64_t{0});
    const bool splits = is_matrix || kind == "bias";
    if (splits && (tensor.shape.empty() || tensor.shape.back() % total != 0)) {
      fail(tensor.where(), ": found the shape ", shape_text(tensor.shape),
           ", expected outputs that split as ", excerpt(parts));
    }
    int64_t first = 0;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const int64_t count = splits ? tensor.shape.back() / total * parts[i] : 0;
      show(concat(parent_of(module), ".", fused->second[i], ".", kind), tensor,
           splits ? tensor.transposed(first, count) : tensor);
      first += count;
    }
  }

  std::map<std::string, StoredTensor> take() { return std::move(views_); }

 private:
  void show(const std::string& name, const StoredTensor& stored, StoredTensor view) {
    view.name = name;
    view.stored_name = stored.name;
    const auto [entry, is_new] = views_.emplace(name, std::move(view));
    if (!is_new)
      fail(stored.where(), ": found the same weights in ", entry->second.stored_name,
           ", expected them once");
  }

  const Json& config_;
  std::map<std::string, StoredTensor> views_;
};

}  // namespace

void show_under_torch_names(TensorStore& store, Json& config, ModelShape& shape) {
  if (!shape.is_ernie() || store.names_starting_with("ernie.").empty()) return;
  Renamer renamer(config);
  for (const std::string& name : store.names_starting_with("")) renamer.add(store.at(name));
  std::map<std::string, StoredTensor> views = renamer.take();
  in_context((store.folder() / "config.json").string(), [&] {
    fastdeploy::translate_back(config, views);
    shape = ModelShape(config);
  });
  store.show_instead(std::move(views));
}

std::string paddle_name(const std::string& name) { return with_prefix(name, "model.", "ernie."); }

PaddlePlace paddle_place(const std::string& module) {
  for (const auto& [fused, leaves] : kFused) {
    if (std::ranges::find(leaves, leaf_of(module)) == leaves.end()) continue;
    PaddlePlace place{paddle_name(concat(parent_of(module), ".", fused)), {}, true};
    for (const std::string& leaf : leaves)
      place.members.push_back(concat(parent_of(module), ".", leaf));
    return place;
  }
  return {paddle_name(module), {module}, is_transposed(module)};
}

}  // namespace moeq
