// The matrix product for a few tokens, where the latency of the sort and the rotation would
// outweigh the work. A CTA serves one choice: it reads the choice's id and streams that expert's
// weights, and while those are on their way it quantizes the choice's input by itself. Its
// warpgroups take the tiles in turn, and one more warp copies them and adds up their sums.
//
// Each codec has a general kernel, for any input and function, and a common one also a plain kernel
// without that code. A mixed kernel looks the expert up first, and has the general code of several
// codecs.
#include "core/error.hpp"
#include "cuda/common/direct_expert.cuh"
#include "cuda/common/direct_row.cuh"
#include "cuda/sm90/direct_adder.cuh"
#include "cuda/sm90/direct_multiplier.cuh"

namespace moeq::cuda::sm90 {
namespace {

template <class Work>
void with_decoder(Codec codec, const Work& work) {
  switch (codec) {
    case Codec::Int4Fp8: return work(Int4Fp8Decoder());
    case Codec::Int4Int8: return work(Int4Int8Decoder());
    case Codec::TwoLevel: return work(TwoLevelDecoder());
    case Codec::Int8Int8: return work(Int8Decoder());
    case Codec::Fp8Fp8: return work(Fp8Decoder<Codec::Fp8Fp8>());
    case Codec::Fp8Block: return work(Fp8Decoder<Codec::Fp8Block>());
    case Codec::Int4Half: return work(Int4HalfDecoder<Codec::Int4Half, 128>());
    case Codec::Int4Half64: return work(Int4HalfDecoder<Codec::Int4Half64, 64>());
    case Codec::Int4Half32: return work(Int4HalfDecoder<Codec::Int4Half32, 32>());
    case Codec::Mxfp4Half: return work(Mxfp4Decoder());
    case Codec::Nvfp4Half: return work(Nvfp4Decoder());
    case Codec::Int8Half: return work(ByteHalfDecoder<Codec::Int8Half, 64>());
    case Codec::Fp8Half: return work(ByteHalfDecoder<Codec::Fp8Half, 64>());
    case Codec::Half: return work(FloatDecoder<Codec::Half>());
    case Codec::BFloat: return work(FloatDecoder<Codec::BFloat>());
    case Codec::Int4Half16: fail("no direct kernel was built for this weight type");
  }
}

__device__ __forceinline__ uint32_t input_ready() { return shared_start(); }

__device__ __forceinline__ void init_barriers(const DirectLayout& layout, int multipliers) {
  if (static_cast<int>(threadIdx.x) < layout.stages) {
    DirectRing ring(layout);
    ring.stage += threadIdx.x * layout.stage_bytes;
    barrier_init(ring.full(), 1);
    barrier_init(ring.empty(), 128 * multipliers);
    if (threadIdx.x == 0) barrier_init(input_ready(), 1);
    fence_async_proxy();
  }
  __syncthreads();
}

// See DirectArgs::delay_nanoseconds.
__device__ __forceinline__ void delay_copies(const DirectArgs& args, uint32_t start) {
  while (!args.reads_x() && nanoseconds() - start < args.delay_nanoseconds &&
         !barrier_is_done(input_ready(), 0)) {
    __nanosleep(64);
  }
}

__device__ __forceinline__ void share_row(int threads) {
  fence_async_proxy();
  sync_threads(1, threads);
}

__device__ __forceinline__ int own_warpgroup() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 128), 0);
}

template <class Decoder, bool kIsGeneral, int kWarpgroups = direct_warpgroups(Decoder::kCodec)>
__global__ void __launch_bounds__((128 * kWarpgroups) + 32, 2)
    direct_kernel(const __grid_constant__ DirectArgs args) {
  constexpr int kMultipliers = direct_multipliers(Decoder::kCodec);
  const uint32_t start = nanoseconds();
  const Share share(args);
  if (share.choice >= args.batch.choices()) return hold_sm(args);
  init_barriers(args.layout, kMultipliers);

  const int warpgroup = own_warpgroup();
  const bool needs_block = kIsGeneral && args.format.needs_block();
  const uint32_t first_stage = DirectRing(args.layout).full();
  if (warpgroup == kWarpgroups) {
    prefetch_addresses(args.blocks, static_cast<int>(threadIdx.x % 32));
    start_kernel(args.reads_x());
    const Found found = find_expert(args, share.choice);
    if (is_elected()) {
      publish(found);
      if (found.expert < 0) barrier_arrive(first_stage);
    }
    // Otherwise the others learn it with the first stage.
    if (needs_block) sync_threads(2, (128 * kWarpgroups) + 32);
    delay_copies(args, start);
    if (__any_sync(kAllLanes, found.expert >= 0))
      copy_and_add<Decoder, kIsGeneral>(args, share, args.blocks.base + found.address.offset);
    return;
  }

  Multiplier<Decoder> multiplier(args, warpgroup);
  const std::byte* block = args.blocks.base;
  if constexpr (kIsGeneral) {
    start_kernel(args.reads_x());
    if (needs_block) {
      sync_threads(2, (128 * kWarpgroups) + 32);
      const Found found = published();
      if (__any_sync(kAllLanes, found.expert < 0)) return wait_for_previous_kernel();
      block += found.address.offset;
    }
  }
  const DirectRow<Decoder, 128 * kWarpgroups, kIsGeneral> row(args, args.layout.room, share.choice,
                                                              block);
  if constexpr (!kIsGeneral) start_kernel(args.reads_x());
  wait_for_previous_kernel();
  if (threadIdx.x == (128 * kWarpgroups) - 1) barrier_arrive(input_ready());
  row.quantize();
  share_row(128 * kWarpgroups);
  if (warpgroup >= kMultipliers) return;
  barrier_wait(first_stage, 0);
  if (__any_sync(kAllLanes, published().expert >= 0)) multiplier.run(share.tiles);
}

template <class Decoder, int kWarpgroups>
__device__ __forceinline__ void run_kind(const DirectArgs& args, const Share& share,
                                         const std::byte* block, uint32_t start) {
  constexpr int kMultipliers = direct_multipliers(Decoder::kCodec);
  init_barriers(args.layout, kMultipliers);
  const int warpgroup = own_warpgroup();
  if (warpgroup == kWarpgroups) {
    delay_copies(args, start);
    copy_and_add<Decoder, true>(args, share, block);
    return;
  }
  Multiplier<Decoder> multiplier(args, warpgroup);
  const DirectRow<Decoder, 128 * kWarpgroups, true> row(args, args.layout.room, share.choice,
                                                        block);
  wait_for_previous_kernel();
  if (threadIdx.x == 0) barrier_arrive(input_ready());
  row.quantize();
  share_row(128 * kWarpgroups);
  // Asked again, since no register is left to keep it while the row is quantized.
  if (own_warpgroup() < kMultipliers) multiplier.run(share.tiles);
}

template <class Usual, int kWarpgroups = direct_warpgroups(Usual::kCodec)>
__global__ void __launch_bounds__((128 * kWarpgroups) + 32, 2)
    mixed_kernel(const __grid_constant__ MixedArgs mixed) {
  const uint32_t start = nanoseconds();
  // The kinds differ only in how their tiles and inputs are stored.
  const DirectArgs& usual = mixed.usual;
  const Share share(usual, mixed.shared);
  if (share.choice >= usual.batch.choices()) return hold_sm(usual);
  const bool finds = __any_sync(kAllLanes, threadIdx.x == 0);
  if (finds) prefetch_addresses(usual.blocks, static_cast<int>(threadIdx.x));
  start_kernel(usual.reads_x());
  if (finds) {
    const Found own = find_expert(usual, share.choice);
    if (is_elected()) publish(own);
  }
  __syncthreads();
  const Found found = published();
  if (__any_sync(kAllLanes, found.expert < 0)) return wait_for_previous_kernel();
  const std::byte* block = usual.blocks.base + found.address.offset;
  // By a vote, ptxas sees that the warp agrees, and keeps its uniform registers.
  const auto is = [&](int kind) { return __any_sync(kAllLanes, found.address.kind == kind); };
  static_assert(kWideCodecs == std::array{Codec::Int8Int8, Codec::BFloat, Codec::Half});
  if (is(mixed.kinds.usual)) [[likely]] {
    run_kind<Usual, kWarpgroups>(usual, share, block, start);
  } else if (is(mixed.kinds.wide[0])) {
    run_kind<Int8Decoder, kWarpgroups>(mixed.wide[0], share, block, start);
  } else if (is(mixed.kinds.wide[1])) {
    run_kind<FloatDecoder<Codec::BFloat>, kWarpgroups>(mixed.wide[1], share, block, start);
  } else {
    run_kind<FloatDecoder<Codec::Half>, kWarpgroups>(mixed.wide[2], share, block, start);
  }
}

template <class Args>
void launch(void (*kernel)(Args), const Args& all, const DirectArgs& args, cudaStream_t stream) {
  launch_dependent(reinterpret_cast<const void*>(kernel), &all, args.layout.ctas,
                   (128 * direct_warpgroups(args.codec)) + 32, args.layout.total_bytes, stream);
}

}  // namespace

void launch_uniform_direct(const DirectArgs& args, cudaStream_t stream) {
  with_decoder(args.codec, [&]<class Decoder>(Decoder /*type*/) {
    if constexpr (is_common(Decoder::kCodec)) {
      if (args.is_plain()) return launch(direct_kernel<Decoder, false>, args, args, stream);
    }
    launch(direct_kernel<Decoder, true>, args, args, stream);
  });
}

void launch_mixed_direct(const MixedArgs& args, cudaStream_t stream) {
  with_decoder(args.usual.codec, [&]<class Decoder>(Decoder /*type*/) {
    if constexpr (std::ranges::count(kUsualCodecs, Decoder::kCodec) > 0) {
      launch(mixed_kernel<Decoder>, args, args.usual, stream);
    } else {
      fail("no mixed direct kernel was built for this weight type");
    }
  });
}

}  // namespace moeq::cuda::sm90
