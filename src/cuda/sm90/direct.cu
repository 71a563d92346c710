// The matrix product for a few tokens, where the latency of the sort and the rotation would
// outweigh the work. A CTA serves one choice: it reads the choice's id and streams that expert's
// weights, and while those are on their way it quantizes the choice's input by itself. Its
// warpgroups take the tiles in turn, and one more warp copies them and adds up their sums.
//
// Each common codec has a plain kernel, whose threads quantize before they know the expert. The
// general kernel looks the expert up first, and then takes any codec, input and function. Code
// that the plain kernels only jump over would cost them a tenth of their time.
#include "core/error.hpp"
#include "cuda/sm90/direct_adder.cuh"
#include "cuda/sm90/direct_multiplier.cuh"
#include "cuda/sm90/direct_row.cuh"

namespace moeq::cuda::sm90 {
namespace {

#pragma nv_exec_check_disable
template <class Work>
__host__ __device__ __forceinline__ void with_decoder(Codec codec, const Work& work) {
  switch (codec) {
    case Codec::Int4Fp8: return work(Int4Fp8Decoder());
    case Codec::Int4Int8: return work(Int4Int8Decoder());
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
    case Codec::Int4Half16: break;  // See has_direct_kernel.
  }
}

struct Found {
  int expert;
  ExpertAddress address;
};

// By one warp. The first 128 addresses are loaded together with the id, which saves a trip to the
// cache before the first weights can be asked for.
__device__ __forceinline__ Found find_expert(const DirectArgs& args, int choice) {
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

// A spare CTA only holds its SM until the next kernel's CTAs have been placed, which would
// otherwise get two to that SM.
__device__ __forceinline__ void hold_sm(const DirectArgs& args) {
  start_kernel(args.reads_x());
  wait_for_previous_kernel();
  __nanosleep(1500);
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

__device__ __forceinline__ int own_warpgroup() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 128), 0);
}

template <class Decoder, int kWarpgroups = direct_warpgroups(Decoder::kCodec, false)>
__global__ void __launch_bounds__((128 * kWarpgroups) + 32, 2)
    plain_kernel(const __grid_constant__ DirectArgs args) {
  constexpr int kMultipliers = direct_multipliers(Decoder::kCodec, false);
  const uint32_t start = nanoseconds();
  const Share share(args);
  if (share.choice >= args.batch.choices()) return hold_sm(args);
  init_barriers(args.layout, kMultipliers);

  const int warpgroup = own_warpgroup();
  const uint32_t shared_expert = shared_start() + DirectLayout::kExpert;
  const uint32_t first_stage = DirectRing(args.layout).full();
  if (warpgroup == kWarpgroups) {
    prefetch_addresses(args.blocks, static_cast<int>(threadIdx.x % 32));
    start_kernel(args.reads_x());
    // The others learn it with the first stage. They would wait for a load of their own.
    const auto [expert, address] = find_expert(args, share.choice);
    if (is_elected()) {
      store_shared_4(shared_expert, expert);
      if (expert < 0) barrier_arrive(first_stage);
    }
    delay_copies(args, start);
    if (__any_sync(kAllLanes, expert >= 0))
      copy_and_add<Decoder, false>(args, share, args.blocks.base + address.offset);
    return;
  }

  Multiplier<Decoder, false> multiplier(args, warpgroup);
  const DirectRow<Decoder::kCodec, false> row(args, share.choice, nullptr);
  start_kernel(args.reads_x());
  wait_for_previous_kernel();
  if (threadIdx.x == (128 * kWarpgroups) - 1) barrier_arrive(input_ready());
  row.quantize();
  if (warpgroup >= kMultipliers) return;
  barrier_wait(first_stage, 0);
  const auto expert = static_cast<int>(load_shared_4(shared_expert));
  if (__any_sync(kAllLanes, expert >= 0)) multiplier.run(share.tiles);
}

template <class Decoder>
__device__ __forceinline__ void run_kind(const DirectArgs& args, const Share& share,
                                         const std::byte* block, uint32_t start) {
  constexpr int kMultipliers = direct_multipliers(Decoder::kCodec, true);
  init_barriers(args.layout, kMultipliers);
  const int warpgroup = own_warpgroup();
  if (warpgroup == kGeneralWarpgroups) {
    delay_copies(args, start);
    copy_and_add<Decoder, true>(args, share, block);
    return;
  }
  Multiplier<Decoder, true> multiplier(args, warpgroup);
  const DirectRow<Decoder::kCodec, true> row(args, share.choice, block);
  wait_for_previous_kernel();
  if (threadIdx.x == 0) barrier_arrive(input_ready());
  row.quantize();
  if (warpgroup < kMultipliers) multiplier.run(share.tiles);
}

__global__ void __launch_bounds__((128 * kGeneralWarpgroups) + 32, 2)
    general_kernel(const __grid_constant__ DirectKinds kinds) {
  const uint32_t start = nanoseconds();
  // They differ only in how their tiles and inputs are stored.
  const DirectArgs& any = kinds.front();
  const Share share(any);
  if (share.choice >= any.batch.choices()) return hold_sm(any);
  prefetch_addresses(any.blocks, static_cast<int>(threadIdx.x % 32));
  start_kernel(any.reads_x());
  const Found found = find_expert(any, share.choice);
  if (__any_sync(kAllLanes, found.expert < 0)) return wait_for_previous_kernel();
  const DirectArgs& args = kinds[found.address.kind];
  with_decoder(args.codec, [&]<class Decoder>(Decoder /*type*/) {
    run_kind<Decoder>(args, share, any.blocks.base + found.address.offset, start);
  });
}

}  // namespace

void launch_plain_direct(const DirectArgs& args, cudaStream_t stream) {
  with_decoder(args.codec, [&]<class Decoder>(Decoder /*type*/) {
    if constexpr (is_common(Decoder::kCodec)) {
      launch_dependent(reinterpret_cast<const void*>(plain_kernel<Decoder>), &args,
                       args.layout.ctas, (128 * direct_warpgroups(Decoder::kCodec, false)) + 32,
                       args.layout.total_bytes, stream);
    } else {
      fail("no plain direct kernel was built for this weight type");
    }
  });
}

void launch_general_direct(const DirectKinds& kinds, cudaStream_t stream) {
  const DirectLayout& layout = kinds.front().layout;
  launch_dependent(reinterpret_cast<const void*>(general_kernel), &kinds, layout.ctas,
                   (128 * kGeneralWarpgroups) + 32, layout.total_bytes, stream);
}

}  // namespace moeq::cuda::sm90
