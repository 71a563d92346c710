// The grouped GEMM: a persistent, warp-specialized kernel over the sort's list of token tiles.
//
//   one thread    claims an item, and has the TMA copy its weights into a ring of stages
//   one thread    waits for the previous kernel, and has the TMA copy the item's tokens beside them
//   warpgroups    decode a stage's weights into registers, multiply them with the tokens by wgmma,
//                 add the scaled sums to their totals, and release the stage
//
// After an item's last stage, each warpgroup applies biases and the expert function, and stores its
// rows. They run freely: making them take turns at the tensor cores does not pay on an H200.
#pragma once

#include <algorithm>

#include "core/error.hpp"
#include "cuda/sm90/gemm_item.cuh"

namespace moeq::cuda::sm90 {

// The widths that an item is compiled for: 8, 16, and then every 16 or every power of two.
template <class Decoder, int kShape>
constexpr int item_width(int index) {
  const int width = is_common(Decoder::kCodec) && index > 0 ? 16 * index : 8 << index;
  return std::min(width, kShapes[kShape].max_tokens);
}

template <class Decoder, int kShape>
constexpr int widest_item() {
  int index = 0;
  while (item_width<Decoder, kShape>(index) < kShapes[kShape].max_tokens) ++index;
  return index;
}

// Runs the narrowest wgmma that covers the item's rows. The planner's tile sizes are among these
// widths, so wgmma never reads past the stage. Each branch is a miss of the instruction cache,
// hence the binary search.
template <class Decoder, int kShape, int kLow = 0, int kHigh = widest_item<Decoder, kShape>()>
__device__ __forceinline__ void run_item(const GemmArgs& args, Ring& ring,
                                         const TileReader<Decoder>& reader, const Work& work,
                                         int warpgroup) {
  constexpr int kMiddle = (kLow + kHigh) / 2;
  constexpr int kTokens = item_width<Decoder, kShape>(kMiddle);
  if constexpr (kLow == kHigh) {
    Item<Decoder, kShape, kTokens>(args, ring, reader).run(work, warpgroup);
  } else if (work.rows <= kTokens) {
    run_item<Decoder, kShape, kLow, kMiddle>(args, ring, reader, work, warpgroup);
  } else {
    run_item<Decoder, kShape, kMiddle + 1, kHigh>(args, ring, reader, work, warpgroup);
  }
}

template <class Decoder, int kShape>
__device__ __forceinline__ void multiply_items(const GemmArgs& args, Ring ring, int warpgroup) {
  constexpr int kTiles = kShapes[kShape].tiles_per_warpgroup;
  const TileReader<Decoder> reader(
      args.matrix, (warpgroup * kTiles * args.matrix.tile_bytes) - args.stage.tokens_offset);
  // The shuffles and the vote let ptxas see that the warp agrees, and use uniform registers.
  const auto next_work = [&] {
    ring.wait_full();
    const Work work = Work::load(ring.work());
    const auto agreed = [](int value) { return __shfl_sync(kAllLanes, value, 0); };
    return Work{agreed(work.first_row), agreed(work.rows), agreed(work.first_row_tile)};
  };
  for (Work work = next_work(); __any_sync(kAllLanes, work.rows != 0); work = next_work()) {
    if (work.first_row_tile + (warpgroup * kTiles) < args.matrix.row_tiles) {
      run_item<Decoder, kShape>(args, ring, reader, work, warpgroup);
      continue;
    }
    // Past the matrix's last rows there is nothing to do but to pass the stages on.
#pragma unroll 1
    for (int i = 0; i < args.matrix.column_tiles; ++i) {
      ring.wait_full();
      ring.release(ring.empty(), args.stage);
    }
  }
  wait_for_boxes();
}

template <int kShape>
struct ShapeConstants {
  static constexpr KernelShape kValue = kShapes[kShape];
  static constexpr int kWarpgroups = kValue.warpgroups;
  static constexpr int kThreads = kValue.threads();
  static constexpr int kCtasPerSm = kValue.ctas_per_sm;
  static constexpr int kRowTiles = kValue.row_tiles();

  static constexpr bool kMovesRegisters = kValue.moves_registers();
  static constexpr int kCopyRegisters = kValue.copy_registers();
  static constexpr int kMultiplyRegisters = kValue.registers();
};

template <class Decoder, int kShape, class Shape = ShapeConstants<kShape>>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kCtasPerSm)
    gemm_kernel(const __grid_constant__ GemmArgs args) {
  const Ring ring(args.stage);
  if (static_cast<int>(threadIdx.x) < args.stage.stages) {
    const uint32_t stage = ring.stage + (threadIdx.x * args.stage.stage_bytes);
    barrier_init(stage - StageLayout::kFull, 2);
    barrier_init(stage - StageLayout::kEmpty, 128 * Shape::kWarpgroups);
    barrier_init(stage - StageLayout::kAnnounced, 1);
    store_shared_4(stage - StageLayout::kKey, stage - StageLayout::kEmpty);
    fence_async_proxy();
  }
  __syncthreads();
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 32), 0);
  // Under a test of threadIdx, ptxas would give up uniform registers for the rest of the kernel.
  if (Shape::kCtasPerSm > 1 && warp == 0) {
    if (is_elected()) prefetch_likely_item<Shape::kRowTiles>(args);
    __syncwarp();
  }
  start_kernel(args.waits_first);

  const int warpgroup = warp / 4;
  if (warpgroup == Shape::kWarpgroups) {
    if constexpr (Shape::kMovesRegisters) shrink_registers<Shape::kCopyRegisters>();
    if (warp % 4 == 0) {
      if (is_elected()) copy_weights<Shape::kRowTiles>(args, ring);
    } else if (warp % 4 == 1) {
      constexpr unsigned kOffset = StageLayout::group_scales_offset(Shape::kValue, Decoder::kCodec);
      if (is_elected()) copy_tokens<Decoder::kCodec, kOffset>(args, ring);
    }
  } else {
    if constexpr (Shape::kMovesRegisters) grow_registers<Shape::kMultiplyRegisters>();
    multiply_items<Decoder, kShape>(args, ring, Shape::kWarpgroups == 1 ? 0 : warpgroup);
  }
}

template <class Decoder, int kShape = 0>
void launch_gemm(const GemmLaunch& launch) {
  if constexpr (kShape == kShapes.size()) {
    fail("no GEMM kernel of shape ", launch.shape, " was built for this weight type");
  } else {
    if constexpr (has_kernel(Decoder::kCodec, kShape)) {
      if (launch.shape == kShape) {
        launch_dependent(reinterpret_cast<const void*>(gemm_kernel<Decoder, kShape>), &launch.args,
                         launch.ctas, kShapes[kShape].threads(), launch.args.stage.total_bytes,
                         launch.stream);
        return;
      }
    }
    launch_gemm<Decoder, kShape + 1>(launch);
  }
}

}  // namespace moeq::cuda::sm90
