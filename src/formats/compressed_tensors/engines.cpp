#include "formats/compressed_tensors/engines.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "formats/compressed_tensors/scheme.hpp"
#include "layout/layout.hpp"

namespace moeq {
namespace {

// As the config declares them, which leaves out the types of scales and of floats.
bool are_alike(const Scheme& first, const Scheme& second) {
  if (!first.is_quantized() || !second.is_quantized())
    return first.is_quantized() == second.is_quantized();
  return first == second ||
         compressed_tensors::group_of(first) == compressed_tensors::group_of(second);
}

bool is_w4afp8(const Scheme& scheme) {
  return scheme.weights == WeightType::Int4 && scheme.activations == ActivationType::Fp8;
}

bool has_kernel(const Scheme& scheme, bool is_expert) {
  if (!scheme.is_quantized() || scheme.weights == WeightType::Fp4) return true;
  const bool is_fp8 = scheme.weights == WeightType::Fp8;
  const bool by_row = scheme.group_rows == 1;
  const bool by_channel = by_row && scheme.group_size == 0;
  const bool by_tensor = scheme.group_rows == 0;
  const bool by_token = scheme.scaling == ActivationScaling::PerToken;
  if (scheme.activations == ActivationType::Unquantized)
    return is_fp8 ? !is_expert && (by_channel || !by_row) : by_row;
  if (scheme.zero_points) return false;
  if (scheme.weights == WeightType::Int4)
    return by_row && by_token && (is_w4afp8(scheme) ? scheme.group_size == 128 : !is_expert);
  if (is_fp8 != (scheme.activations == ActivationType::Fp8)) return false;
  if (is_fp8 && scheme.group_rows > 1) return scheme.scaling == ActivationScaling::PerGroup;
  if (!is_expert) return by_channel || by_tensor;
  return by_token ? by_channel : is_fp8 && by_tensor;
}

// Empty if there is none. An expert is judged by its gate.
std::string obstacle_in(const ExportedMatrix& matrix, bool is_expert, const std::string& dtype) {
  const Scheme& scheme = matrix.scheme;
  const std::string what = scheme.describe() + (is_expert ? " experts" : " linear layers");
  if (!has_kernel(scheme, is_expert)) return "it has no GPU kernel for " + what;
  const auto needs_multiple = [&](int64_t size, int64_t step) {
    return concat("for ", what, " it needs multiples of ", step, ", and ", excerpt(matrix.module),
                  " has a size of ", size);
  };
  if (is_w4afp8(scheme)) {
    const int64_t step = is_expert ? 256 : 128;
    if (matrix.columns % step != 0) return needs_multiple(matrix.columns, step);
    if (matrix.rows % step != 0) return needs_multiple(matrix.rows, step);
    if (dtype != "bfloat16")
      return concat("for ", what, " it needs bfloat16, and the model's dtype is ", excerpt(dtype));
  } else if (is_expert && scheme.group_rows > 1) {
    if (matrix.rows % scheme.group_rows != 0) return needs_multiple(matrix.rows, scheme.group_rows);
  } else if (is_expert && scheme.is_quantized() &&
             scheme.activations == ActivationType::Unquantized) {
    const int64_t step = scheme.group_size == 0 ? 128 : scheme.group_size;
    if (matrix.columns % step != 0) return needs_multiple(matrix.columns, step);
    if (scheme.group_size != 0 && matrix.rows % step != 0) return needs_multiple(matrix.rows, step);
  }
  return "";
}

std::string difference(const ExportedMatrix& first, const ExportedMatrix& second) {
  return concat(excerpt(first.module), " is ", first.scheme.describe(), " and ",
                excerpt(second.module), " is ", second.scheme.describe());
}

const ExportedMatrix* first_unlike(const std::vector<ExportedMatrix>& matrices) {
  const auto found = std::ranges::find_if(matrices, [&](const ExportedMatrix& matrix) {
    return !are_alike(matrix.scheme, matrices.front().scheme);
  });
  return found == matrices.end() ? nullptr : &*found;
}

// The linear layers that vLLM multiplies as one matrix.
std::map<std::string, std::vector<ExportedMatrix>> fused(
    const std::vector<ExportedMatrix>& linears) {
  static const std::map<std::string, std::string> kFusedWith = {{"k_proj", "q_proj"},
                                                                {"v_proj", "q_proj"},
                                                                {"up_proj", "gate_proj"},
                                                                {"kv_a_proj_with_mqa", "q_a_proj"}};
  std::map<std::string, std::vector<ExportedMatrix>> result;
  for (const ExportedMatrix& matrix : linears) {
    const auto first = kFusedWith.find(leaf_of(matrix.module));
    result[first == kFusedWith.end() ? matrix.module
                                     : concat(parent_of(matrix.module), ".", first->second)]
        .push_back(matrix);
  }
  return result;
}

}  // namespace

std::set<std::string> obstacles_for_vllm(const ExportedModel& model) {
  std::string of_experts;
  for (const auto& [layer, matrices] : model.experts) {
    if (const ExportedMatrix* other = first_unlike(matrices)) {
      of_experts =
          "it gives all experts of a layer one scheme, but " + difference(matrices.front(), *other);
      break;
    }
    if (of_experts.empty()) of_experts = obstacle_in(matrices[kGate], true, model.dtype);
  }
  std::string of_linears;
  for (const auto& [name, matrices] : fused(model.linears)) {
    ExportedMatrix whole = matrices.front();
    for (const ExportedMatrix& part : std::span(matrices).subspan(1)) whole.rows += part.rows;
    const ExportedMatrix* other = first_unlike(matrices);
    of_linears = other == nullptr ? obstacle_in(whole, false, model.dtype)
                                  : "it joins linear layers that must then have one scheme, but " +
                                        difference(whole, *other);
    if (!of_linears.empty()) break;
  }
  std::set<std::string> obstacles = {of_experts, of_linears};
  obstacles.erase("");
  return obstacles;
}

// It dequantizes all experts by one scheme while it stacks them, and it does not stack Granite's.
// It leaves out NVFP4's tensor scales. A layer of float experts it either takes as it is, or stops
// at.
bool would_mislead_transformers(const ExportedModel& model, const Family& family) {
  std::vector<ExportedMatrix> quantized;
  for (const auto& [layer, matrices] : model.experts) {
    if (first_unlike(matrices) != nullptr || matrices[0].scheme.has_tensor_scale()) return true;
    if (matrices.front().scheme.is_quantized()) quantized.push_back(matrices.front());
  }
  return std::string_view(family.model_type) == "granitemoe" || quantized.empty() ||
         first_unlike(quantized) != nullptr;
}

}  // namespace moeq
