#include "moe/shared_experts.hpp"

#include <algorithm>

#include "parallel/shards.hpp"

namespace moeq {
namespace {

// With more, each token's choices would grow by too much.
constexpr int64_t kMostParts = 2;

// A part would get an activation scale of its own, or a piece of a group or a rotation.
bool can_cut(const Scheme& down, int64_t units) {
  const bool has_token_scale = down.activations != ActivationType::Unquantized &&
                               down.scaling == ActivationScaling::PerToken;
  return !has_token_scale && units % kTileColumns == 0 && units % down.hadamard_block == 0 &&
         units % std::max(down.group_size, 1) == 0;
}

}  // namespace

std::vector<StoredBlock> cut_into_experts(const Model& model, const std::string& module,
                                          const LayerLayout& routed) {
  if (!routed.function().is_plain()) return {};
  StoredBlock whole;
  for (const char* projection : kPlainProjections) {
    const std::string name = concat(module, ".", projection);
    const TensorStore& store = model.folder().store;
    if (store.names_starting_with(name + ".").empty() || store.contains(name + ".bias")) return {};
    StoredBlock linear = model.linear(name);
    if (linear.matrices.front().scheme.weights == WeightType::Float32) return {};
    whole.matrices.push_back(std::move(linear.matrices.front()));
    whole.tensors.insert(whole.tensors.end(), linear.tensors.begin(), linear.tensors.end());
  }
  const MatrixSource& down = whole.matrices[kDown];
  const int64_t units = routed.intermediate();
  const int64_t count = down.columns / units;
  const auto feeds_down = [&](const MatrixSource& matrix) {
    return matrix.rows == down.columns && matrix.columns == routed.inputs();
  };
  if (!feeds_down(whole.matrices[kGate]) || !feeds_down(whole.matrices[kUp]) ||
      down.rows != routed.outputs() || down.columns % units != 0 || count > kMostParts ||
      routed.experts() + count > kMaxExperts || (count > 1 && !can_cut(down.scheme, units))) {
    return {};
  }
  std::vector<StoredBlock> parts;
  parts.reserve(count);
  for (int64_t part = 0; part < count; ++part)
    parts.push_back(shard_of(whole, {part * units, units}));
  return parts;
}

}  // namespace moeq
