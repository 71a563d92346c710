// A choice's expert, its address and its weight, for a kernel that reads them before its
// predecessor has ended. The loads pass the L1 cache, which may still hold those of an earlier call
// at the same address.
#pragma once

#include "core/batch.hpp"
#include "cuda/common/ptx.cuh"
#include "routing/address_table.hpp"

namespace moeq::cuda {

__device__ __forceinline__ int early_expert_of(const Batch& batch, int choice, int experts) {
  return batch.expert_of(choice, experts, [](const auto* id) { return __ldcg(id); });
}

__device__ __forceinline__ ExpertAddress early_address_of(const AddressTable& table, int expert) {
  if (table.addresses == nullptr) return {};
  const longlong2 words = __ldcg(reinterpret_cast<const longlong2*>(table.addresses + expert));
  return {words.x, words.y};
}

// Each thread asks for eight. An address is then one trip to the L2 cache away, and none to memory.
// A loop here would cost the rest of a kernel its uniform registers.
__device__ __forceinline__ void prefetch_addresses(const AddressTable& table, int thread) {
  constexpr int kPerLine = 128 / sizeof(ExpertAddress);
  if (table.addresses != nullptr)
    prefetch_line(table.addresses + min(thread * kPerLine, table.experts - 1));
}

__device__ __forceinline__ float early_weight_of(const Batch& batch, int choice) {
  if (batch.weight_type == DType::Float32)
    return __ldcg(static_cast<const float*>(batch.weights) + choice);
  const uint32_t bits = __ldcg(static_cast<const std::uint16_t*>(batch.weights) + choice);
  return batch.weight_type == DType::Float16 ? unpack_fp16(bits).x : unpack_bf16(bits).x;
}

}  // namespace moeq::cuda
