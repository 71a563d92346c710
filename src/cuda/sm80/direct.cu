// The matrix product for a few tokens, where two more kernels would take as long as the work. A CTA
// serves one row tile of one choice: it reads the choice's id and streams that expert's weights,
// and while those are on their way it quantizes the choice's input by itself. Each warp has one
// fragment, and the token stands for all eight.
#include "cuda/common/biases.cuh"
#include "cuda/common/direct_row.cuh"
#include "cuda/sm80/decoders.cuh"
#include "cuda/sm80/kernels.hpp"
#include "cuda/sm80/multiply.cuh"

namespace moeq::cuda::sm80 {
namespace {

__device__ __forceinline__ float load_shared_float(uint32_t offset) {
  return __uint_as_float(load_shared_4(shared_start() + offset));
}

__device__ __forceinline__ void store_pair(const DirectArgs& args, int choice, int row_tile,
                                           float2 sums, float2 biases) {
  const float row_scale = load_shared_float(RowRoom::kRowScale);
  const float scale = args.output_factors == nullptr ? row_scale : 1.0F;
  if (args.output_factors != nullptr && row_tile == 0 && threadIdx.x == 0)
    args.output_factors[choice] = row_scale;
  float2 pair[] = {{__fmul_rn(sums.x, scale), __fmul_rn(sums.y, scale)}};
  const bool gated = args.matrix.gated;
  finish(pair, args.epilogue, gated, [&](int /*index*/) { return biases; });

  const GemmOutput& output = args.output;
  const uint32_t bits =
      output.dtype == DType::Float16 ? pack_fp16(pair->x, pair->y) : pack_bf16(pair->x, pair->y);
  // Lane 4g stores the pair's first row, and the next lane its second.
  const auto half = static_cast<int>(threadIdx.x % 4);
  const int column = (row_tile * (gated ? kTilePairs : kTileRows)) + (half * kTilePairs) +
                     static_cast<int>(threadIdx.x / 4);
  store_global_if(
      half < (gated ? 1 : 2) && column < output.columns,
      static_cast<std::uint16_t*>(output.data) + (int64_t{choice} * output.pitch) + column,
      static_cast<std::uint16_t>(bits >> (16 * (half % 2))), store_policy(output.stays_in_cache));
}

template <class Decoder>
__global__ void __launch_bounds__(kDirectThreads, 4)
    direct_kernel(const __grid_constant__ DirectArgs args) {
  using Row = DirectRow<Decoder, kDirectThreads, true, true>;
  constexpr int kTiles = direct_tiles_per_stage(Decoder::kCodec);
  const MatrixTiles& matrix = args.matrix;
  const DirectLayout& layout = args.layout;
  const auto choice = static_cast<int>(blockIdx.x / matrix.row_tiles);
  const auto row_tile = static_cast<int>(blockIdx.x % matrix.row_tiles);
  if (threadIdx.x < 32) prefetch_addresses(args.blocks, static_cast<int>(threadIdx.x));
  start_kernel(args.reads_x());
  // x is there already, and comes before the weights. The hidden values come after them.
  if (args.reads_x()) Row::start_copies(args, layout.room, choice);
  end_group_of_copies();
  const int expert = early_expert_of(args.batch, choice, args.blocks.experts);
  const ExpertAddress address = early_address_of(args.blocks, max(expert, 0));
  if (__any_sync(kAllLanes, expert < 0 || address.kind != args.kind)) {
    finish_copies_16();
    return wait_for_previous_kernel();
  }
  const std::byte* block = args.blocks.base + address.offset;

  const auto own_offset = static_cast<int>(16 * threadIdx.x);
  const std::byte* source = block + matrix.offset +
                            (int64_t{row_tile} * matrix.column_tiles * matrix.tile_bytes) +
                            own_offset;
  int uncopied = matrix.column_tiles;
  const auto fill = [&](uint32_t stage) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i, --uncopied, source += matrix.tile_bytes) {
      if (uncopied > 0)
        copy_tile<Decoder, kDirectThreads>(stage + (i * matrix.tile_bytes) + own_offset, source,
                                           own_offset, matrix.tile_bytes);
    }
    end_group_of_copies();
  };
  const uint32_t ring = shared_start() + layout.room.end;
  const uint32_t last = shared_start() + layout.total_bytes - layout.stage_bytes;
#pragma unroll 1
  for (uint32_t stage = ring; stage != last; stage += layout.stage_bytes) fill(stage);

  float2 biases{};
  if (args.epilogue.first_bias >= 0)
    biases = load_biases(args.epilogue, matrix.gated, block, row_tile,
                         static_cast<int>(threadIdx.x / 4));
  const TileReader<Decoder> reader(matrix, 0);
  constexpr bool kHasTwoLevels = Decoder::kCodec == Codec::TwoLevel;
  const uint32_t upper_level = kHasTwoLevels ? reader.load_row_scales(block, row_tile) : 0;
  const Row row(args, layout.room, choice, block);
  wait_for_previous_kernel();
  if (args.reads_x()) {
    wait_for_copies(layout.stages - 1);
  } else {
    Row::start_copies(args, layout.room, choice);
    finish_copies_16();
  }
  __syncthreads();
  row.quantize();

  constexpr int kTileInputBytes = planes_per_tile(Decoder::kOperand) * kPlaneRowBytes;
  const uint32_t inputs =
      keep(shared_start() + layout.room.row_offset + (threadIdx.x % 32 / 8 * 16));
  uint32_t stage = last;
  TotalOf<Decoder> totals[1][1][4] = {};
  const auto add_tile = [&](int first, int index) {
    const int tile = first + index;
    Weights<Decoder> weights[1];
    weights->read(reader, stage + (index * matrix.tile_bytes));
    multiply<1, 1>(
        totals, weights,
        [&](int /*eight*/, int i) {
          return load_matrices(inputs + (tile * kTileInputBytes) + (64 * i));
        },
        [&](int /*eight*/) {
          const float scale = load_shared_float(RowRoom::kGroupScales + (4 * tile));
          return float2{scale, scale};
        },
        [](int /*eight*/) { return true; });
  };
#pragma unroll 1
  for (int first = 0; first < matrix.column_tiles; first += kTiles) {
    wait_for_copies(layout.stages - 2);
    __syncthreads();
    fill(stage);
    stage = stage == last ? ring : stage + layout.stage_bytes;
    if (kTiles == 2 && first + 1 < matrix.column_tiles) {
      add_tile(first, 0);
      add_tile(first, 1);
    } else {
      add_tile(first, 0);
    }
  }
  const float2 scales = kHasTwoLevels ? unpack_bf16(upper_level) : reader.row_scales(stage);
  store_pair(args, choice, row_tile,
             {static_cast<float>(totals[0][0][0]) * scales.x,
              static_cast<float>(totals[0][0][2]) * scales.y},
             biases);
}

}  // namespace

void launch_direct_kernel(const MatrixLayout& matrix, const DirectArgs& args, const Grid& grid) {
  with_decoder(matrix, [&]<class Decoder>(Decoder /*type*/) {
    if constexpr (Decoder::kStep == kShortestStep) {
      fail("no direct kernel was built for this weight type");
    } else {
      launch_dependent(reinterpret_cast<const void*>(direct_kernel<Decoder>), &args, grid.ctas,
                       grid.threads, grid.shared_bytes, grid.stream);
    }
  });
}

}  // namespace moeq::cuda::sm80
