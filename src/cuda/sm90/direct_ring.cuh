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
    choice = static_cast<int>(blockIdx.x / ctas);
    take(args.matrix, blockIdx.x % ctas, ctas);
  }

  // See SharedChoices. A CTA that gets no tiles is left without a choice.
  __device__ Share(const DirectArgs& args, const SharedChoices& shared) {
    const int top_k = args.batch.top_k;
    const int usual = args.layout.ctas_per_choice;
    const int per_token = shared.units(top_k) * usual;
    const int token = static_cast<int>(blockIdx.x) / per_token;
    int cta = static_cast<int>(blockIdx.x) % per_token;
    const int routed = top_k - shared.count;
    const bool is_shared = cta >= routed * usual;
    const int ctas = is_shared ? shared.ratio * usual : usual;
    if (is_shared) cta -= routed * usual;
    take(args.matrix, cta % ctas, ctas);
    choice = tiles == 0 ? INT32_MAX : (token * top_k) + (is_shared ? routed : 0) + (cta / ctas);
  }

  __device__ void take(const MatrixTiles& matrix, uint32_t part, uint32_t ctas) {
    first_row_tile = static_cast<int>(part * matrix.row_tiles / ctas);
    const auto end = static_cast<int>((part + 1) * matrix.row_tiles / ctas);
    tiles = (end - first_row_tile) * matrix.column_tiles;
  }

  int choice = 0;
  int first_row_tile = 0;
  int tiles = 0;
};

}  // namespace moeq::cuda::sm90
