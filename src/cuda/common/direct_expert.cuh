// How a CTA of a direct kernel learns the expert of its choice.
#pragma once

#include <bit>

#include "cuda/common/choices.cuh"
#include "cuda/common/product.hpp"
#include "cuda/common/row_room.hpp"

namespace moeq::cuda {

struct Found {
  int expert;
  ExpertAddress address;
};

// By one warp. The first 128 addresses are loaded together with the id, which saves a trip to the
// cache before the first weights can be asked for.
__device__ __forceinline__ Found find_expert(const DirectProduct& args, int choice) {
  const AddressTable& table = args.blocks;
  if (table.addresses == nullptr) return {};
  const int id = early_expert_of(args.batch, choice, table.experts);
  const auto load = [&](int i) {
    return early_address_of(table,
                            min((32 * i) + static_cast<int>(threadIdx.x % 32), table.experts - 1));
  };
  // As an array, the compiler would index them in local memory.
  const ExpertAddress first = load(0);
  const ExpertAddress second = load(1);
  const ExpertAddress third = load(2);
  const ExpertAddress fourth = load(3);
  const int expert = __shfl_sync(kAllLanes, id, 0);
  const bool is_even = (expert & 32) == 0;
  ExpertAddress found = is_even ? ExpertAddress(first) : second;
  if ((expert & 64) != 0) found = is_even ? ExpertAddress(third) : fourth;
  if (expert >= 128) found = early_address_of(table, expert);
  return {expert,
          {__shfl_sync(kAllLanes, found.offset, expert & 31),
           __shfl_sync(kAllLanes, static_cast<int>(found.kind), expert & 31)}};
}

// The other warps take it from here. If each read the table, they would queue for its few lines
// for microseconds.
__device__ __forceinline__ void publish(const Found& found) {
  const auto offset = std::bit_cast<uint2>(found.address.offset);
  store_shared_16(shared_start() + RowRoom::kFound,
                  {static_cast<uint32_t>(found.expert), static_cast<uint32_t>(found.address.kind),
                   offset.x, offset.y});
}

__device__ __forceinline__ Found published() {
  const uint4 words = load_shared_16(shared_start() + RowRoom::kFound);
  return {static_cast<int>(words.x), {std::bit_cast<int64_t>(uint2{words.z, words.w}), words.y}};
}

// A spare CTA only holds its SM until the next kernel's CTAs have been placed, which would
// otherwise get two to that SM.
__device__ __forceinline__ void hold_sm(const DirectProduct& args) {
  start_kernel(args.reads_x());
  wait_for_previous_kernel();
  __nanosleep(1500);
}

}  // namespace moeq::cuda
