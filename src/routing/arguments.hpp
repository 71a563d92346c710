// Checks of the tensors that a caller passes. Each refusal names the argument.
#pragma once

#include <initializer_list>

#include "core/batch.hpp"

namespace moeq {

inline constexpr int64_t kAnySize = -1;

void require(const char* name, const TensorView& tensor, Device device,
             std::initializer_list<DType> dtypes, std::initializer_list<int64_t> shape);
void require_memory(const char* name, const TensorView& tensor);
void require_aligned(const char* name, const void* memory);

// These check one argument of a call, and enter it into the batch.
void take_x(Batch& batch, const TensorView& x, Device device, int64_t columns);
void take_ids(Batch& batch, const TensorView& ids, Device device, int64_t tokens);
void take_weights(Batch& batch, const TensorView& weights, Device device);

}  // namespace moeq
