// Any expert function but plain SwiGLU, which is the epilogue of the GEMM. A CTA has one choice.
#include "cuda/common/choices.cuh"
#include "cuda/common/passes.hpp"

namespace moeq::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) activate(const __grid_constant__ ActivateArgs args) {
  start_kernel(false);
  const auto choice = static_cast<int>(blockIdx.x);
  const int row = __ldcg(args.row_of_choice + choice);
  const int expert = row < 0 ? 0 : early_expert_of(args.batch, choice, args.blocks.experts);
  const ExpertAddress address = early_address_of(args.blocks, expert);
  wait_for_previous_kernel();
  if (row < 0 || address.kind != args.kind) return;

  const auto* biases = reinterpret_cast<const float*>(args.blocks.base + address.offset);
  // Two bf16 values in each word.
  const uint32_t* factors =
      static_cast<const uint32_t*>(args.factors) + (int64_t{row} * args.pitch);
  uint32_t* hidden = static_cast<uint32_t*>(args.hidden) + (int64_t{row} * args.pitch / 2);
  const auto value = [&](int unit, float gate, float up) {
    if (unit >= args.units) return 0.0F;
    if (args.function.has_biases) {
      gate += __ldcg(biases + unit);
      up += __ldcg(biases + args.units + unit);
    }
    return args.function(gate, up, [](float x) { return __expf(x); });
  };
  for (auto unit = static_cast<int>(2 * threadIdx.x); unit < args.units; unit += 2 * kThreads) {
    const int first = args.is_fused ? unit + (unit / kTilePairs * kTilePairs) : unit;
    const int apart = args.function.has_gate ? args.pitch : 0;
    const int second = first + (args.is_fused ? kTilePairs : apart);
    const float2 gates = unpack_bf16(__ldcg(factors + (first / 2)));
    const float2 ups = unpack_bf16(__ldcg(factors + (second / 2)));
    hidden[unit / 2] = pack_bf16(value(unit, gates.x, ups.x), value(unit + 1, gates.y, ups.y));
  }
}

}  // namespace

void launch_activate(const ActivateArgs& args, cudaStream_t stream) {
  launch_dependent(reinterpret_cast<const void*>(activate), &args, args.batch.choices(), kThreads,
                   0, stream);
}

}  // namespace moeq::cuda
