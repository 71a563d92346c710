#include "routing/arguments.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/tensor.hpp"
#include "layout/layout.hpp"

namespace moeq {

void require(const char* name, const TensorView& tensor, Device device,
             std::initializer_list<DType> dtypes, std::initializer_list<int64_t> shape) {
  if (tensor.device != device) {
    fail(name, ": found it on ", device_name(tensor.device), ", expected ", device_name(device),
         ", where the weights are");
  }
  if (std::ranges::find(dtypes, tensor.dtype) == dtypes.end()) {
    std::string names;
    for (const DType dtype : dtypes)
      names += concat(names.empty() ? "" : " or ", dtype_name(dtype));
    fail(name, ": found the dtype ", dtype_name(tensor.dtype), ", expected ", names);
  }
  if (!std::ranges::equal(tensor.shape, shape, [](int64_t found, int64_t wanted) {
        return found >= 0 && (wanted == kAnySize || found == wanted);
      })) {
    std::string sizes;
    for (const int64_t size : shape) {
      sizes += concat(sizes.empty() ? "" : ", ", size == kAnySize ? "any" : concat(size));
    }
    fail(name, ": found the shape ", shape_text(tensor.shape), ", expected [", sizes, "]");
  }
  require_memory(name, tensor);
}

void require_memory(const char* name, const TensorView& tensor) {
  const bool is_empty = std::ranges::count(tensor.shape, 0) > 0;
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (!is_empty && (address == 0 || address % dtype_bytes(tensor.dtype) != 0)) {
    fail(name, ": found the address ", tensor.data, ", expected memory aligned for its dtype");
  }
}

void require_aligned(const char* name, const void* memory) {
  if (memory == nullptr || reinterpret_cast<std::uintptr_t>(memory) % 16 != 0) {
    fail(name, ": found the address ", memory, ", expected memory aligned to 16 bytes");
  }
}

void take_x(Batch& batch, const TensorView& x, Device device, int64_t columns) {
  require("x", x, device, {DType::BFloat16, DType::Float16, DType::Float32}, {kAnySize, columns});
  batch.tokens = x.shape[0];
  batch.dtype = x.dtype;
  batch.x = x.data;
}

void take_ids(Batch& batch, const TensorView& ids, Device device, int64_t tokens) {
  require("topk_ids", ids, device, {DType::Int32, DType::Int64}, {tokens, kAnySize});
  if (ids.shape[1] < 1 || ids.shape[1] > kMaxExperts) {
    fail("topk_ids: found ", ids.shape[1], " choices per token, expected 1 to ", kMaxExperts);
  }
  batch.tokens = ids.shape[0];
  batch.top_k = static_cast<int>(ids.shape[1]);
  batch.ids = ids.data;
  batch.id_type = ids.dtype;
}

void take_weights(Batch& batch, const TensorView& weights, Device device) {
  require("topk_weights", weights, device, {DType::Float32, DType::BFloat16, DType::Float16},
          {batch.tokens, batch.top_k});
  batch.weights = weights.data;
  batch.weight_type = weights.dtype;
}

}  // namespace moeq
