// The most that mma.sync can do: products of random registers, with nothing between them.
#include "cuda/runtime/current_device.hpp"
#include "cuda/runtime/launch.hpp"
#include "cuda/sm80/launcher.hpp"
#include "cuda/sm80/ptx.cuh"

namespace moeq::cuda::sm80 {
namespace {

constexpr int kThreads = 512;
constexpr int kFragments = 4;  // Of weights, and of tokens.
constexpr int kRounds = 4096;

// `sink` is null, which the compiler does not know.
template <Operand kOperand>
__global__ void __launch_bounds__(kThreads, 1) bare_kernel(float* sink) {
  uint32_t state = (blockIdx.x * kThreads) + threadIdx.x + 1;
  // As fp16 the values are from 1/8 to 2, with either sign.
  const auto draw = [&] {
    state = (state ^ (state >> 15)) * 0x2C1B3C6D;
    return kOperand == Operand::Int8 ? state : mask_and_flip(state, 0x8FFF8FFF, 0x30003000);
  };
  uint32_t weights[kFragments][4];
  uint2 tokens[kFragments];
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
    for (uint32_t& word : weights[i]) word = draw();
    tokens[i] = {draw(), draw()};
  }
  SumOf<kOperand> sums[kFragments * kFragments][4] = {};
#pragma unroll 4
  for (int round = 0; round < kRounds; ++round) {
#pragma unroll
    for (int i = 0; i < kFragments * kFragments; ++i)
      mma<kOperand>(sums[i], weights[i / kFragments], tokens[i % kFragments]);
  }
#pragma unroll
  for (const auto& four : sums) store_global_if(sink != nullptr, sink, static_cast<float>(four[0]));
}

}  // namespace

int64_t run_bare_products(bool is_int8, int device, void* stream) {
  const CurrentDevice current(device);
  const int ctas = describe_gpu(device).sm_count;
  float* sink = nullptr;
  launch_in_order(reinterpret_cast<const void*>(is_int8 ? bare_kernel<Operand::Int8>
                                                        : bare_kernel<Operand::Half>),
                  static_cast<const void*>(&sink), ctas, kThreads, 0,
                  static_cast<cudaStream_t>(stream));
  const int64_t per_mma = 2 * 16 * 8 * (is_int8 ? 32 : 16);
  return per_mma * kFragments * kFragments * kRounds * (kThreads / 32) * ctas;
}

}  // namespace moeq::cuda::sm80
