// The tensor cores' instruction that every GPU since Ampere has.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "cuda/common/operand.hpp"

namespace moeq::cuda {

template <Operand kOperand>
using SumOf = std::conditional_t<kOperand == Operand::Int8, int, float>;

// sums += 16 rows of weights times 8 tokens, over 32 bytes of K.
template <Operand kOperand>
__device__ __forceinline__ void mma(SumOf<kOperand> (&sums)[4], const uint32_t* weights,
                                    uint2 tokens) {
#define MOEQ_MMA(types, constraint)                                                                \
  asm("mma.sync.aligned." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : constraint(sums[0]), constraint(sums[1]), constraint(sums[2]), constraint(sums[3])         \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(tokens.x),         \
        "r"(tokens.y))
  // NOLINTBEGIN(bugprone-branch-clone): the instructions differ.
  if constexpr (kOperand == Operand::Int8) {
    MOEQ_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else if constexpr (kOperand == Operand::Half) {
    MOEQ_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
    static_assert(kOperand == Operand::BFloat);
    MOEQ_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  }
  // NOLINTEND(bugprone-branch-clone)
#undef MOEQ_MMA
}

}  // namespace moeq::cuda
