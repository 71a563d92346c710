// What the warps of a direct kernel share: their work, and the ring of stages.
#pragma once

#include "cuda/sm90/kernels.hpp"
#include "cuda/sm90/ptx.cuh"

namespace moeq::cuda::sm90 {

struct DirectRing {
  __device__ explicit DirectRing(const DirectLayout& layout)
      : first(shared_start() + layout.ring_offset),
        end(first + (layout.stages * layout.stage_bytes)),
        stage(first) {}

  __device__ __forceinline__ void advance(const DirectLayout& layout) {
    stage += layout.stage_bytes;
    if (stage == end) {
      stage = first;
      parity ^= 1;
    }
  }

  [[nodiscard]] __device__ uint32_t full() const { return stage; }
  [[nodiscard]] __device__ uint32_t empty() const { return stage + 8; }
  [[nodiscard]] __device__ uint32_t sums(int index) const {
    return stage + DirectLayout::kSums + (index * DirectLayout::kSumBytes);
  }

  uint32_t first;
  uint32_t end;
  uint32_t stage;
  uint32_t parity = 0;
};

// The CTA's choice and tiles.
struct Share {
  __device__ explicit Share(const DirectArgs& args) {
    const auto ctas = static_cast<uint32_t>(args.layout.ctas_per_choice);
    const uint32_t part = blockIdx.x % ctas;
    choice = static_cast<int>(blockIdx.x / ctas);
    first_row_tile = static_cast<int>(part * args.matrix.row_tiles / ctas);
    const auto end = static_cast<int>((part + 1) * args.matrix.row_tiles / ctas);
    tiles = (end - first_row_tile) * args.matrix.column_tiles;
  }

  int choice;
  int first_row_tile;
  int tiles;
};

}  // namespace moeq::cuda::sm90
