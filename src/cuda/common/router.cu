#include "cuda/common/mma.cuh"
#include "cuda/common/ptx.cuh"
#include "cuda/common/router.hpp"
#include "cuda/common/warp.cuh"
#include "cuda/runtime/launch.hpp"

namespace moeq::cuda {
namespace {

using exchange::ChooseExperts;

// A CTA has 8 tokens and 8 experts, and its warps take the columns in turn. Lane 4g + c reads 16
// bytes of token g and of expert g. They need not be in the order of mma, only both in the same.
constexpr int kProductWarps = 16;
constexpr int kProductSide = 8;

template <Operand kOperand>
__global__ void __launch_bounds__(32 * kProductWarps, 1)
    router_product(const __grid_constant__ RouterProduct args) {
  constexpr int kAtOnce = 4;
  constexpr int kStride = 4 * kRouterColumnStep * kProductWarps;
  allow_next_kernel();
  const auto lane = static_cast<int>(threadIdx.x % 32);
  const auto warp = static_cast<int>(threadIdx.x / 32);
  const auto per_tokens = static_cast<uint32_t>(args.experts + kProductSide - 1) / kProductSide;
  const auto first_token = static_cast<int>(blockIdx.x / per_tokens * kProductSide);
  const auto first_expert = static_cast<int>(blockIdx.x % per_tokens * kProductSide);
  const auto row_of = [&](const void* matrix, int first, int rows) {
    return static_cast<const std::uint16_t*>(matrix) +
           (int64_t{min(first + (lane / 4), rows - 1)} * args.columns);
  };
  const std::uint16_t* x = row_of(args.x, first_token, args.tokens);
  const std::uint16_t* weights = row_of(args.weights, first_expert, args.experts);
  wait_for_previous_kernel();

  float sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < args.columns; first += kAtOnce * kStride) {
    uint4 of_weights[kAtOnce] = {};
    uint4 of_x[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + (i * kStride) + (((4 * warp) + (lane % 4)) * kRouterColumnStep);
      if (column < args.columns)
        of_weights[i] = __ldcg(reinterpret_cast<const uint4*>(weights + column));
      if (column < args.columns) of_x[i] = __ldcg(reinterpret_cast<const uint4*>(x + column));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const uint32_t rows[] = {of_weights[i].x, 0, of_weights[i].y, 0,
                               of_weights[i].z, 0, of_weights[i].w, 0};
      mma<kOperand>(sums, rows, {of_x[i].x, of_x[i].y});
      mma<kOperand>(sums, rows + 4, {of_x[i].z, of_x[i].w});
    }
  }

  // [warp][expert][token]
  __shared__ float parts[kProductWarps][kProductSide * kProductSide];
  parts[warp][2 * lane] = sums[0];
  parts[warp][(2 * lane) + 1] = sums[1];
  __syncthreads();
  const int expert = first_expert + static_cast<int>(threadIdx.x / kProductSide);
  const int token = first_token + static_cast<int>(threadIdx.x % kProductSide);
  if (warp >= 2 || expert >= args.experts || token >= args.tokens) return;
  float logit = 0;
#pragma unroll
  for (const auto& part : parts) logit += part[threadIdx.x];
  static_cast<std::uint16_t*>(args.logits)[(int64_t{token} * args.experts) + expert] =
      static_cast<std::uint16_t>(kOperand == Operand::Half ? pack_fp16(logit, 0)
                                                           : pack_bf16(logit, 0));
}

// These two have no branch, each of which would be a miss of the instruction cache.
__device__ __forceinline__ float load_any(const void* values, DType dtype, int64_t index) {
  uint32_t bits = 0;
  asm volatile(
      "{\n"
      ".reg .pred wide;\n"
      "setp.ne.u32 wide, %1, 0;\n"
      "@wide ld.global.cg.u32 %0, [%2];\n"
      "@!wide ld.global.cg.u16 %0, [%2];\n"
      "}"
      : "=r"(bits)
      : "r"(static_cast<uint32_t>(dtype == DType::Float32)),
        "l"(static_cast<const std::byte*>(values) + (index * (dtype == DType::Float32 ? 4 : 2))));
  const float of_fp16 = unpack_fp16(bits).x;
  return dtype == DType::Float16 ? of_fp16
                                 : __uint_as_float(bits << (dtype == DType::Float32 ? 0 : 16));
}

__device__ __forceinline__ void store_any_if(bool condition, void* values, DType dtype,
                                             int64_t index, float value) {
  const uint32_t narrow = dtype == DType::Float16 ? pack_fp16(value, 0) : pack_bf16(value, 0);
  store_global_if(condition && dtype == DType::Float32, static_cast<float*>(values) + index, value);
  store_global_if(condition && dtype != DType::Float32, static_cast<std::uint16_t*>(values) + index,
                  static_cast<std::uint16_t>(narrow), store_policy(false));
}

// As ChooseExperts::drop_groups. Key i is that of expert 32i + lane, and lane g ranks group g.
template <int kCount>
__device__ __forceinline__ void drop_groups(const ChooseExperts& step, int (&keys)[kCount],
                                            int lane) {
  // Exact, since an expert's number times the size of a group is below 2^20.
  const int per_expert = ((step.rule.groups << 20) / step.experts) + 1;
  int groups[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) groups[i] = (((32 * i) + lane) * per_expert) >> 20;
  int own = INT32_MIN;
#pragma unroll 1
  for (int group = 0; group < step.rule.groups; ++group) {
    int best = INT32_MIN;
    int second = INT32_MIN;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int key = groups[i] == group ? keys[i] : INT32_MIN;
      second = max(second, min(best, key));
      best = max(best, key);
    }
    const int first = __reduce_max_sync(kAllLanes, best);
    const bool has_first = __ballot_sync(kAllLanes, best == first) >> lane == 1;
    const float sum = ChooseExperts::value_at(first) + ChooseExperts::value_at(__reduce_max_sync(
                                                           kAllLanes, has_first ? second : best));
    own = group == lane ? ChooseExperts::order_of(sum) : own;
  }
  int better = 0;
#pragma unroll 1
  for (int group = 0; group < step.rule.groups; ++group) {
    const int theirs = __shfl_sync(kAllLanes, own, group);
    better += theirs > own || (theirs == own && group < lane) ? 1 : 0;
  }
  const uint32_t kept = __ballot_sync(kAllLanes, better < step.rule.kept_groups);
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    keys[i] = ((kept >> (groups[i] % 32)) & 1) != 0 ? keys[i] : INT32_MIN;
}

constexpr int kChoosingWarps = 4;

// ChooseExperts for the sizes that models have, in far fewer instructions. A warp has a token, and
// a lane kCount of its experts and one of its choices.
template <int kCount, bool kIsSigmoid, bool kHasBiases>
__global__ void __launch_bounds__(32 * kChoosingWarps)
    choose_in_registers(const __grid_constant__ ChooseExperts step) {
  allow_next_kernel();
  const Warp warp{static_cast<int>(threadIdx.x % 32)};
  const int64_t token =
      std::min((int64_t{blockIdx.x} * kChoosingWarps) + (threadIdx.x / 32), step.tokens);
  const auto for_each = [&](const auto& work) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) work(i, (32 * i) + warp.lane);
  };
  wait_for_previous_kernel();
  if (__any_sync(kAllLanes, token == step.tokens)) return;

  float scores[kCount];
  float biases[kCount];
  for_each([&](int i, int expert) {
    const int real = min(expert, step.experts - 1);
    scores[i] = load_any(step.logits, step.logit_type, (token * step.experts) + real);
    if (kHasBiases) biases[i] = load_any(step.biases, step.bias_type, real);
  });
  const bool is_skipped = step.is_padding != nullptr && __ldcg(step.is_padding + token) != 0;

  int keys[kCount];
  const auto set_key = [&](int i, int expert, float value) {
    keys[i] = expert < step.experts ? ChooseExperts::order_of(value) : INT32_MIN;
  };
  const auto best_key = [&] {
    int best = INT32_MIN;
    for_each([&](int i, int /*expert*/) { best = max(best, keys[i]); });
    return __reduce_max_sync(kAllLanes, best);
  };
  for_each([&](int i, int expert) { set_key(i, expert, scores[i]); });
  const float largest = kIsSigmoid ? 0 : ChooseExperts::value_at(best_key());
  float total = 0;
  for_each([&](int i, int expert) {
    scores[i] = std::exp(kIsSigmoid ? -scores[i] : scores[i] - largest);
    total += expert < step.experts ? scores[i] : 0;
  });
  if (!kIsSigmoid) total = warp.sum(total);
  const auto finished = [&](float power) { return kIsSigmoid ? 1 / (1 + power) : power / total; };
  if constexpr (kHasBiases) {
    for_each([&](int i, int expert) { set_key(i, expert, finished(scores[i]) + biases[i]); });
    if (step.rule.kept_groups < step.rule.groups) drop_groups(step, keys, warp.lane);
  }

  int id = step.experts + warp.lane - step.top_k;  // A shared expert's, unless a choice comes.
#pragma unroll 1
  for (int choice = 0; choice < step.top_k; ++choice) {
    const int best = best_key();
    int first = INT32_MAX;
    for_each([&](int i, int expert) { first = min(first, keys[i] == best ? expert : INT32_MAX); });
    first = __reduce_min_sync(kAllLanes, first);
    for_each([&](int i, int expert) { keys[i] = expert == first ? INT32_MIN : keys[i]; });
    id = choice == warp.lane ? first : id;
  }

  float power = 0;
  for_each([&](int i, int /*expert*/) {
    const float theirs = __shfl_sync(kAllLanes, scores[i], id % 32);
    power = id / 32 == i ? theirs : power;
  });
  const RoutingRule& rule = step.rule;
  const bool is_routed = warp.lane < step.top_k;
  const float score = is_routed ? finished(power) : 0;
  const float sum = std::max(warp.sum(score), rule.least_sum);
  float shared_weight = rule.shared_weight;
  if (step.shared_logits != nullptr) [[unlikely]] {
    shared_weight *=
        ChooseExperts::sigmoid(load_any(step.shared_logits, step.shared_logit_type, token));
  }
  const float weight =
      is_routed ? score / (rule.normalizes ? sum : 1) * rule.factor : shared_weight;

  const int choices = step.top_k + rule.shared_experts;
  const int64_t place = (token * choices) + warp.lane;
  store_any_if(warp.lane < choices, step.weights, step.weight_type, place, is_skipped ? 0 : weight);
  if (warp.lane < choices) step.store_id(place, is_skipped ? -1 : id);
}

template <int kCount>
auto kernel_for(const ChooseExperts& step) {
  const bool has_biases = step.biases != nullptr;
  if (step.rule.is_sigmoid)
    return has_biases ? choose_in_registers<kCount, true, true>
                      : choose_in_registers<kCount, true, false>;
  return has_biases ? choose_in_registers<kCount, false, true>
                    : choose_in_registers<kCount, false, false>;
}

}  // namespace

void launch_router_product(const RouterProduct& product, int device, void* stream) {
  const CurrentDevice current(device);
  auto* kernel = product.dtype == DType::Float16 ? router_product<Operand::Half>
                                                 : router_product<Operand::BFloat>;
  launch_dependent(reinterpret_cast<const void*>(kernel), &product,
                   ceil_div(product.tokens, kProductSide) * ceil_div(product.experts, kProductSide),
                   32 * kProductWarps, 0, static_cast<cudaStream_t>(stream));
}

bool launch_short_top_k(const ChooseExperts& step, void* stream) {
  const int64_t count = ceil_div(step.experts, 32);
  const RoutingRule& rule = step.rule;
  const bool takes_groups =
      rule.kept_groups == rule.groups || (step.biases != nullptr && rule.groups <= 32);
  if (count > 16 || !takes_groups || step.top_k + rule.shared_experts > 32) return false;
  auto* kernel = count <= 4   ? kernel_for<4>(step)
                 : count <= 8 ? kernel_for<8>(step)
                              : kernel_for<16>(step);
  launch_dependent(reinterpret_cast<const void*>(kernel), &step,
                   ceil_div(step.tokens, kChoosingWarps), 32 * kChoosingWarps, 0,
                   static_cast<cudaStream_t>(stream));
  return true;
}

}  // namespace moeq::cuda
