#pragma once

#include "cuda/common/product.hpp"

namespace moeq::cuda {

// Of row p of a tile, or of row p + 32. Zero for padding.
__device__ __forceinline__ float load_bias(const Epilogue& epilogue, bool gated,
                                           const std::byte* block, int row_tile, int pair,
                                           bool second) {
  const int row = gated ? (row_tile * kTilePairs) + pair
                        : (row_tile * kTileRows) + pair + (second ? kTilePairs : 0);
  if (row >= epilogue.rows) return 0.0F;
  return __ldcg(reinterpret_cast<const float*>(block) + epilogue.first_bias + row +
                (gated && second ? epilogue.rows : 0));
}

__device__ __forceinline__ float2 load_biases(const Epilogue& epilogue, bool gated,
                                              const std::byte* block, int row_tile, int pair) {
  return {load_bias(epilogue, gated, block, row_tile, pair, false),
          load_bias(epilogue, gated, block, row_tile, pair, true)};
}

}  // namespace moeq::cuda
