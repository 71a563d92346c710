// ERNIE-4.5's Paddle-style tensors, which are renamed, fused and transposed:
//
//   ernie.layers.0.self_attn.qkv_proj.weight [K, Nq + Nk + Nv]
//     = model.layers.0.self_attn.{q_proj, k_proj, v_proj}.weight, transposed, side by side
#pragma once

#include <string>
#include <vector>

#include "io/tensor_store.hpp"
#include "model/shape.hpp"

namespace moeq {

// If the store is Paddle-style, makes it show its tensors as transformers has them. Those of
// quantized experts, and the scales of dense layers, are renamed but otherwise left for the reader.
// The config, and with it the shape, are translated too.
void show_under_torch_names(TensorStore& store, Json& config, ModelShape& shape);

// Of a tensor or module that is not fused.
std::string paddle_name(const std::string& name);

// Where one of transformers' modules lies in Paddle's.
struct PaddlePlace {
  std::string module;
  std::vector<std::string> members;  // transformers' modules in it, in order.
  bool is_transposed;
};

PaddlePlace paddle_place(const std::string& module);

}  // namespace moeq
