// The matrix product for a few tokens, where two more kernels would take as long as the work. A CTA
// serves one choice: it reads the choice's id and streams that expert's weights, and while those
// are on their way it quantizes the choice's input by itself. A team takes whole row tiles. Each of
// its warps has one fragment, and the token stands for all eight.
#include "cuda/common/biases.cuh"
#include "cuda/common/direct_expert.cuh"
#include "cuda/common/direct_row.cuh"
#include "cuda/sm80/decoders.cuh"
#include "cuda/sm80/kernels.hpp"
#include "cuda/sm80/multiply.cuh"

namespace moeq::cuda::sm80 {
namespace {

__device__ __forceinline__ float load_shared_float(uint32_t offset) {
  return __uint_as_float(load_shared_4(shared_start() + offset));
}

template <bool kIsGeneral>
__device__ __forceinline__ void store_pair(const DirectArgs& args, int choice, int row_tile,
                                           float2 sums, float2 biases) {
  const float row_scale = load_shared_float(RowRoom::kRowScale);
  const float scale = args.output_factors == nullptr ? row_scale : 1.0F;
  if (args.output_factors != nullptr && row_tile == 0 && threadIdx.x % kTeamThreads == 0)
    args.output_factors[choice] = row_scale;
  float2 pair[] = {{__fmul_rn(sums.x, scale), __fmul_rn(sums.y, scale)}};
  const bool gated = args.matrix.gated;
  finish(pair, kIsGeneral ? args.epilogue : Epilogue(), gated,
         [&](int /*index*/) { return biases; });

  const GemmOutput& output = args.output;
  const uint32_t bits =
      output.dtype == DType::Float16 ? pack_fp16(pair->x, pair->y) : pack_bf16(pair->x, pair->y);
  // Lane 4g stores the pair's first row, and the next lane its second.
  const auto half = static_cast<int>(threadIdx.x % 4);
  const int column = (row_tile * (gated ? kTilePairs : kTileRows)) + (half * kTilePairs) +
                     static_cast<int>(threadIdx.x % kTeamThreads / 4);
  store_global_if(
      half < (gated ? 1 : 2) && column < output.columns,
      static_cast<std::uint16_t*>(output.data) + (int64_t{choice} * output.pitch) + column,
      static_cast<std::uint16_t>(bits >> (16 * (half % 2))), store_policy(output.stays_in_cache));
}

// A run of row tiles.
struct Share {
  [[nodiscard]] __device__ Share part(uint32_t index, uint32_t parts) const {
    const auto start = [&](uint32_t i) {
      return first + static_cast<int>(i * (end - first) / parts);
    };
    return {start(index), start(index + 1)};
  }

  int first;
  int end;
};

// A team's stages. One never holds tiles of two rows.
template <class Decoder>
class TeamRing {
 public:
  static constexpr int kTiles = direct_tiles_per_stage(Decoder::kCodec);

  __device__ __forceinline__ TeamRing(const DirectArgs& args, int team, Share share,
                                      const std::byte* block)
      : args_(args),
        barrier_(2 + team),
        first_(shared_start() + args.layout.room.end +
               (team * args.layout.stages * args.layout.stage_bytes)),
        last_(first_ + ((args.layout.stages - 1) * args.layout.stage_bytes)),
        stage_(last_),
        row_bytes_(args.matrix.column_tiles * args.matrix.tile_bytes),
        source_(block + args.matrix.offset + (int64_t{share.first} * row_bytes_) + own_offset()),
        left_((share.end - share.first) * row_bytes_),
        left_in_row_(min(left_, row_bytes_)) {}

  // Fills all stages but one.
  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (uint32_t stage = first_; stage != last_; stage += args_.layout.stage_bytes) fill(stage);
  }

  // Waits for the next stage and gives its address. The one before it is filled again.
  __device__ __forceinline__ uint32_t next() {
    wait_for_copies(args_.layout.stages - 2);
    sync_threads(barrier_, kTeamThreads);
    fill(stage_);
    stage_ = stage_ == last_ ? first_ : stage_ + args_.layout.stage_bytes;
    return stage_;
  }

  [[nodiscard]] __device__ uint32_t stage() const { return stage_; }

 private:
  static __device__ __forceinline__ int own_offset() {
    return static_cast<int>(16 * (threadIdx.x % kTeamThreads));
  }

  __device__ __forceinline__ void fill(uint32_t stage) {
    constexpr int kAtOnce = 16 * kTeamThreads;
    constexpr int kCodeBytes = kTiles * tile_code_bytes(weight_bits(Decoder::kCodec));
    const int stage_bytes = args_.layout.stage_bytes;
    const uint32_t target = stage + own_offset();
    const auto copy_from = [&](int first, int bytes) {
#pragma unroll
      for (int offset = first; offset < kTiles * most_tile_bytes<Decoder>(); offset += kAtOnce)
        start_copy_16_if(offset + own_offset() < bytes, target + offset, source_ + offset);
    };
    // Within a row, which is most of the time, little has to be tested.
    if (left_in_row_ > stage_bytes) {
#pragma unroll
      for (int offset = 0; offset < kCodeBytes; offset += kAtOnce)
        start_copy_16(target + offset, source_ + offset);
      copy_from(kCodeBytes, stage_bytes);
      source_ += static_cast<uint32_t>(stage_bytes);
      left_in_row_ -= stage_bytes;
    } else if (left_in_row_ > 0) {
      copy_from(0, left_in_row_);
      source_ += static_cast<uint32_t>(left_in_row_);
      left_ -= row_bytes_;
      left_in_row_ = min(left_, row_bytes_);
    }
    end_group_of_copies();
  }

  const DirectArgs& args_;
  int barrier_;
  uint32_t first_;
  uint32_t last_;
  uint32_t stage_;
  int row_bytes_;
  const std::byte* source_;  // The thread's first bytes of the next copy.
  int left_;                 // Bytes from the start of its row on.
  int left_in_row_;
};

template <class Decoder, bool kIsGeneral>
__global__ void __launch_bounds__(kMaxTeams* kTeamThreads, kIsBeforeHopper || kIsGeneral ? 1 : 2)
    direct_kernel(const __grid_constant__ DirectArgs args) {
  using Row = DirectRow<Decoder, kWholeCta, kIsGeneral, true>;
  const MatrixTiles& matrix = args.matrix;
  const DirectLayout& layout = args.layout;
  const auto choice = static_cast<int>(blockIdx.x / layout.ctas_per_choice);
  if (choice >= args.batch.choices()) return hold_sm(args);
  // By votes and a shuffle, ptxas sees that the warp agrees, and uses uniform registers.
  const int team = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kTeamThreads), 0);
  const Share share = Share{0, matrix.row_tiles}
                          .part(blockIdx.x % layout.ctas_per_choice, layout.ctas_per_choice)
                          .part(team, layout.teams);
  const bool finds = __any_sync(kAllLanes, threadIdx.x == 0);
  if (finds) prefetch_addresses(args.blocks, static_cast<int>(threadIdx.x));
  start_kernel(args.reads_x());
  // x is there already, and comes before the weights. The hidden values come after them.
  if (args.reads_x()) Row::start_copies(args, layout.room, choice);
  if (finds) {
    const Found own = find_expert(args, choice);
    if (threadIdx.x == 0) publish(own);
  }
  finish_copies_16();
  __syncthreads();
  const Found found = published();
  if (__any_sync(kAllLanes, found.expert < 0 || found.address.kind != args.kind))
    return wait_for_previous_kernel();
  const std::byte* block = args.blocks.base + found.address.offset;

  TeamRing<Decoder> ring(args, team, share, block);
  ring.start();
  const TileReader<Decoder> reader(matrix, 0);
  const Row row(args, layout.room, choice, block);
  if (!args.reads_x()) {
    wait_for_previous_kernel();
    Row::start_copies(args, layout.room, choice);
    finish_copies_16();
    __syncthreads();
  }
  row.quantize();
  __syncthreads();

  constexpr int kTileInputBytes = planes_per_tile(Decoder::kOperand) * kPlaneRowBytes;
  const uint32_t inputs =
      keep(shared_start() + layout.room.row_offset + (threadIdx.x % 32 / 8 * 16));
#pragma unroll 1
  for (int row_tile = share.first; row_tile < share.end; ++row_tile) {
    float2 biases{};
    if (kIsGeneral && args.epilogue.first_bias >= 0)
      biases = load_biases(args.epilogue, matrix.gated, block, row_tile,
                           static_cast<int>(threadIdx.x % kTeamThreads / 4));
    constexpr bool kHasTwoLevels = Decoder::kCodec == Codec::TwoLevel;
    const uint32_t upper_level = kHasTwoLevels ? reader.load_row_scales(block, row_tile) : 0;
    TotalOf<Decoder> totals[1][1][4] = {};
    const auto add_tile = [&](int first, int index) {
      const int tile = first + index;
      Weights<Decoder> weights[1];
      weights->read(reader, ring.stage() + (index * matrix.tile_bytes));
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
    for (int first = 0; first < matrix.column_tiles; first += ring.kTiles) {
      ring.next();
      if (ring.kTiles == 2 && first + 1 < matrix.column_tiles) {
        add_tile(first, 0);
        add_tile(first, 1);
      } else {
        add_tile(first, 0);
      }
    }
    const float2 scales =
        kHasTwoLevels ? unpack_bf16(upper_level) : reader.row_scales(ring.stage());
    store_pair<kIsGeneral>(args, choice, row_tile,
                           {static_cast<float>(totals[0][0][0]) * scales.x,
                            static_cast<float>(totals[0][0][2]) * scales.y},
                           biases);
  }
}

}  // namespace

void launch_direct_kernel(const MatrixLayout& matrix, const DirectArgs& args, const Grid& grid) {
  with_decoder(matrix, [&]<class Decoder>(Decoder /*type*/) {
    if constexpr (Decoder::kStep == kShortestStep) {
      fail("no direct kernel was built for this weight type");
    } else {
      auto* kernel = args.is_plain() ? direct_kernel<Decoder, !has_plain_direct(Decoder::kCodec)>
                                     : direct_kernel<Decoder, true>;
      launch_dependent(reinterpret_cast<const void*>(kernel), &args, grid.ctas, grid.threads,
                       grid.shared_bytes, grid.stream);
    }
  });
}

}  // namespace moeq::cuda::sm80
