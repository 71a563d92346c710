// FastDeploy's dialect of config.json. It has other keys and other defaults than transformers'.
#pragma once

#include "io/tensor_store.hpp"
#include "model/shape.hpp"

namespace moeq::fastdeploy {

// Of a shard's metadata, in moeq's exports. Nothing in the tensors tells how they were rotated, and
// config.json can be another run's.
inline constexpr const char* kHadamardKey = "moeq:hadamard_block_size";

// Respells transformers' config so that FastDeploy builds the same model from it, or refuses it.
void translate_config(Json& config, const ModelShape& shape, const TensorStore& store);

// The way back, for a Paddle-style checkpoint whose tensors have transformers' names already. Those
// that FastDeploy would pass over, and transformers would not, are taken out.
void translate_back(Json& config, std::map<std::string, StoredTensor>& tensors);

}  // namespace moeq::fastdeploy
