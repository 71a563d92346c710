// wgmma with the weights in registers and kTokens tokens in shared memory.
//
// The instruction names each of its kTokens / 2 accumulator registers, so every width is spelt out
// by the macros below.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/sm90/kernel_shapes.hpp"

namespace moeq::cuda::sm90 {

// sums = (kKeep ? sums : 0) + weights * tokens, over 32 bytes of K. run_fp8 decides at run time
// whether it keeps them.
template <int kTokens>
struct Wgmma;

// The same for FP8 operands and fp16 sums. A register holds two tokens of one row.
template <int kTokens>
struct WgmmaToFp16;

// clang-format off
#define MOEQ_NAMES_4 "%0, %1"
#define MOEQ_NAMES_8 MOEQ_NAMES_4 ", %2, %3"
#define MOEQ_NAMES_16 MOEQ_NAMES_8 ", %4, %5, %6, %7"
#define MOEQ_NAMES_24 MOEQ_NAMES_16 ", %8, %9, %10, %11"
#define MOEQ_NAMES_32 MOEQ_NAMES_24 ", %12, %13, %14, %15"
#define MOEQ_NAMES_40 MOEQ_NAMES_32 ", %16, %17, %18, %19"
#define MOEQ_NAMES_48 MOEQ_NAMES_40 ", %20, %21, %22, %23"
#define MOEQ_NAMES_56 MOEQ_NAMES_48 ", %24, %25, %26, %27"
#define MOEQ_NAMES_64 MOEQ_NAMES_56 ", %28, %29, %30, %31"
#define MOEQ_NAMES_72 MOEQ_NAMES_64 ", %32, %33, %34, %35"
#define MOEQ_NAMES_80 MOEQ_NAMES_72 ", %36, %37, %38, %39"
#define MOEQ_NAMES_88 MOEQ_NAMES_80 ", %40, %41, %42, %43"
#define MOEQ_NAMES_96 MOEQ_NAMES_88 ", %44, %45, %46, %47"
#define MOEQ_NAMES_104 MOEQ_NAMES_96 ", %48, %49, %50, %51"
#define MOEQ_NAMES_112 MOEQ_NAMES_104 ", %52, %53, %54, %55"
#define MOEQ_NAMES_120 MOEQ_NAMES_112 ", %56, %57, %58, %59"
#define MOEQ_NAMES_128 MOEQ_NAMES_120 ", %60, %61, %62, %63"
#define MOEQ_NAMES_136 MOEQ_NAMES_128 ", %64, %65, %66, %67"
#define MOEQ_NAMES_144 MOEQ_NAMES_136 ", %68, %69, %70, %71"
#define MOEQ_NAMES_152 MOEQ_NAMES_144 ", %72, %73, %74, %75"
#define MOEQ_NAMES_160 MOEQ_NAMES_152 ", %76, %77, %78, %79"
#define MOEQ_NAMES_168 MOEQ_NAMES_160 ", %80, %81, %82, %83"
#define MOEQ_NAMES_176 MOEQ_NAMES_168 ", %84, %85, %86, %87"
#define MOEQ_NAMES_184 MOEQ_NAMES_176 ", %88, %89, %90, %91"
#define MOEQ_NAMES_192 MOEQ_NAMES_184 ", %92, %93, %94, %95"

#define MOEQ_FOUR(C, i) C(sums[i]), C(sums[(i) + 1]), C(sums[(i) + 2]), C(sums[(i) + 3])
#define MOEQ_SUMS_4(C) C(sums[0]), C(sums[1])
#define MOEQ_SUMS_8(C) MOEQ_FOUR(C, 0)
#define MOEQ_SUMS_16(C) MOEQ_SUMS_8(C), MOEQ_FOUR(C, 4)
#define MOEQ_SUMS_24(C) MOEQ_SUMS_16(C), MOEQ_FOUR(C, 8)
#define MOEQ_SUMS_32(C) MOEQ_SUMS_24(C), MOEQ_FOUR(C, 12)
#define MOEQ_SUMS_40(C) MOEQ_SUMS_32(C), MOEQ_FOUR(C, 16)
#define MOEQ_SUMS_48(C) MOEQ_SUMS_40(C), MOEQ_FOUR(C, 20)
#define MOEQ_SUMS_56(C) MOEQ_SUMS_48(C), MOEQ_FOUR(C, 24)
#define MOEQ_SUMS_64(C) MOEQ_SUMS_56(C), MOEQ_FOUR(C, 28)
#define MOEQ_SUMS_72(C) MOEQ_SUMS_64(C), MOEQ_FOUR(C, 32)
#define MOEQ_SUMS_80(C) MOEQ_SUMS_72(C), MOEQ_FOUR(C, 36)
#define MOEQ_SUMS_88(C) MOEQ_SUMS_80(C), MOEQ_FOUR(C, 40)
#define MOEQ_SUMS_96(C) MOEQ_SUMS_88(C), MOEQ_FOUR(C, 44)
#define MOEQ_SUMS_104(C) MOEQ_SUMS_96(C), MOEQ_FOUR(C, 48)
#define MOEQ_SUMS_112(C) MOEQ_SUMS_104(C), MOEQ_FOUR(C, 52)
#define MOEQ_SUMS_120(C) MOEQ_SUMS_112(C), MOEQ_FOUR(C, 56)
#define MOEQ_SUMS_128(C) MOEQ_SUMS_120(C), MOEQ_FOUR(C, 60)
#define MOEQ_SUMS_136(C) MOEQ_SUMS_128(C), MOEQ_FOUR(C, 64)
#define MOEQ_SUMS_144(C) MOEQ_SUMS_136(C), MOEQ_FOUR(C, 68)
#define MOEQ_SUMS_152(C) MOEQ_SUMS_144(C), MOEQ_FOUR(C, 72)
#define MOEQ_SUMS_160(C) MOEQ_SUMS_152(C), MOEQ_FOUR(C, 76)
#define MOEQ_SUMS_168(C) MOEQ_SUMS_160(C), MOEQ_FOUR(C, 80)
#define MOEQ_SUMS_176(C) MOEQ_SUMS_168(C), MOEQ_FOUR(C, 84)
#define MOEQ_SUMS_184(C) MOEQ_SUMS_176(C), MOEQ_FOUR(C, 88)
#define MOEQ_SUMS_192(C) MOEQ_SUMS_184(C), MOEQ_FOUR(C, 92)

// LIKE is the width that has as many registers with 32-bit sums.
#define MOEQ_WGMMA_TEXT(N, LIKE, TYPES, INPUTS)                                            \
  "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" MOEQ_NAMES_##LIKE "}, " INPUTS ", "

#define MOEQ_WGMMA_INPUTS                                                                  \
  "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(tokens)

#define MOEQ_WGMMA_ASM(N, LIKE, INPUTS, KEEP, TYPES, CONSTRAINT, MODIFIERS)                \
  asm volatile(MOEQ_WGMMA_TEXT(N, LIKE, TYPES, INPUTS) KEEP MODIFIERS ";"                  \
               : MOEQ_SUMS_##LIKE(CONSTRAINT)                                              \
               : MOEQ_WGMMA_INPUTS, "n"(int{kKeep}))

#define MOEQ_DEFINE_WGMMA(N, INPUTS, KEEP)                                                 \
  template <>                                                                              \
  struct Wgmma<N> {                                                                        \
    template <Operand kOperand, bool kKeep, class Sum>                                     \
    static __device__ __forceinline__ void run(Sum (&sums)[(N) / 2],                       \
                                               const std::uint32_t* weights,               \
                                               std::uint64_t tokens) {                     \
      if constexpr (kOperand == Operand::Fp8) {                                            \
        MOEQ_WGMMA_ASM(N, N, INPUTS, KEEP, "k32.f32.e4m3.e4m3", "+f", ", 1, 1");           \
      } else if constexpr (kOperand == Operand::Int8) {                                    \
        MOEQ_WGMMA_ASM(N, N, INPUTS, KEEP, "k32.s32.s8.s8", "+r", "");                     \
      } else if constexpr (kOperand == Operand::Half) {                                    \
        MOEQ_WGMMA_ASM(N, N, INPUTS, KEEP, "k16.f32.f16.f16", "+f", ", 1, 1, 0");          \
      } else {                                                                             \
        MOEQ_WGMMA_ASM(N, N, INPUTS, KEEP, "k16.f32.bf16.bf16", "+f", ", 1, 1, 0");        \
      }                                                                                    \
    }                                                                                      \
    static __device__ __forceinline__ void run_fp8(float (&sums)[(N) / 2],                 \
                                                   const std::uint32_t* weights,           \
                                                   std::uint64_t tokens, bool keep) {      \
      asm volatile("{.reg .pred keep; setp.ne.b32 keep, " KEEP ", 0;"                      \
                   MOEQ_WGMMA_TEXT(N, N, "k32.f32.e4m3.e4m3", INPUTS) "keep, 1, 1;}"       \
                   : MOEQ_SUMS_##N("+f")                                                   \
                   : MOEQ_WGMMA_INPUTS, "r"(int{keep}));                                   \
    }                                                                                      \
  }

MOEQ_DEFINE_WGMMA(8, "{%4, %5, %6, %7}, %8", "%9");
MOEQ_DEFINE_WGMMA(16, "{%8, %9, %10, %11}, %12", "%13");
MOEQ_DEFINE_WGMMA(24, "{%12, %13, %14, %15}, %16", "%17");
MOEQ_DEFINE_WGMMA(32, "{%16, %17, %18, %19}, %20", "%21");
MOEQ_DEFINE_WGMMA(40, "{%20, %21, %22, %23}, %24", "%25");
MOEQ_DEFINE_WGMMA(48, "{%24, %25, %26, %27}, %28", "%29");
MOEQ_DEFINE_WGMMA(56, "{%28, %29, %30, %31}, %32", "%33");
MOEQ_DEFINE_WGMMA(64, "{%32, %33, %34, %35}, %36", "%37");
MOEQ_DEFINE_WGMMA(72, "{%36, %37, %38, %39}, %40", "%41");
MOEQ_DEFINE_WGMMA(80, "{%40, %41, %42, %43}, %44", "%45");
MOEQ_DEFINE_WGMMA(88, "{%44, %45, %46, %47}, %48", "%49");
MOEQ_DEFINE_WGMMA(96, "{%48, %49, %50, %51}, %52", "%53");
MOEQ_DEFINE_WGMMA(112, "{%56, %57, %58, %59}, %60", "%61");
MOEQ_DEFINE_WGMMA(128, "{%64, %65, %66, %67}, %68", "%69");
MOEQ_DEFINE_WGMMA(144, "{%72, %73, %74, %75}, %76", "%77");
MOEQ_DEFINE_WGMMA(160, "{%80, %81, %82, %83}, %84", "%85");
MOEQ_DEFINE_WGMMA(176, "{%88, %89, %90, %91}, %92", "%93");
MOEQ_DEFINE_WGMMA(192, "{%96, %97, %98, %99}, %100", "%101");

#define MOEQ_DEFINE_WGMMA_TO_FP16(N, HALF, INPUTS, KEEP)                                   \
  template <>                                                                              \
  struct WgmmaToFp16<N> {                                                                  \
    template <Operand kOperand, bool kKeep>                                                \
    static __device__ __forceinline__ void run(std::uint32_t (&sums)[(N) / 4],             \
                                               const std::uint32_t* weights,               \
                                               std::uint64_t tokens) {                     \
      static_assert(kOperand == Operand::Fp8);                                             \
      MOEQ_WGMMA_ASM(N, HALF, INPUTS, KEEP, "k32.f16.e4m3.e4m3", "+r", ", 1, 1");          \
    }                                                                                      \
  }

MOEQ_DEFINE_WGMMA_TO_FP16(8, 4, "{%2, %3, %4, %5}, %6", "%7");
MOEQ_DEFINE_WGMMA_TO_FP16(16, 8, "{%4, %5, %6, %7}, %8", "%9");
MOEQ_DEFINE_WGMMA_TO_FP16(32, 16, "{%8, %9, %10, %11}, %12", "%13");
MOEQ_DEFINE_WGMMA_TO_FP16(48, 24, "{%12, %13, %14, %15}, %16", "%17");
MOEQ_DEFINE_WGMMA_TO_FP16(64, 32, "{%16, %17, %18, %19}, %20", "%21");
MOEQ_DEFINE_WGMMA_TO_FP16(80, 40, "{%20, %21, %22, %23}, %24", "%25");
MOEQ_DEFINE_WGMMA_TO_FP16(96, 48, "{%24, %25, %26, %27}, %28", "%29");
MOEQ_DEFINE_WGMMA_TO_FP16(112, 56, "{%28, %29, %30, %31}, %32", "%33");
MOEQ_DEFINE_WGMMA_TO_FP16(128, 64, "{%32, %33, %34, %35}, %36", "%37");
MOEQ_DEFINE_WGMMA_TO_FP16(144, 72, "{%36, %37, %38, %39}, %40", "%41");
MOEQ_DEFINE_WGMMA_TO_FP16(160, 80, "{%40, %41, %42, %43}, %44", "%45");
MOEQ_DEFINE_WGMMA_TO_FP16(176, 88, "{%44, %45, %46, %47}, %48", "%49");
MOEQ_DEFINE_WGMMA_TO_FP16(192, 96, "{%48, %49, %50, %51}, %52", "%53");
// clang-format on

// What a decoder's sums are made with, and of.
template <class Decoder, int kTokens>
struct Product {
  static constexpr bool kIsFp16 = Decoder::kCodec == Codec::Int4Fp8;
  static constexpr int kRegisters = kTokens / (kIsFp16 ? 4 : 2);
  using Instruction = std::conditional_t<kIsFp16, WgmmaToFp16<kTokens>, Wgmma<kTokens>>;
  using Sum =
      std::conditional_t<kIsFp16, std::uint32_t,
                         std::conditional_t<Decoder::kOperand == Operand::Int8, int, float>>;
  using Total = std::conditional_t<Decoder::kScaledPerStep && !kIsFp16, float, Sum>;
};

// Describes tokens in shared memory: rows of 128 bytes with the 128-byte swizzle, starting at a
// multiple of 1024, or 32, 64 or 96 bytes further along K. The address is in units of 16 bytes.
__device__ __forceinline__ std::uint64_t token_descriptor(std::uint32_t address) {
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  constexpr std::uint64_t kEightRowStride = std::uint64_t{1024 >> 4} << 32;
  return kSwizzle128 | kEightRowStride | address;
}

// Describes a single token, in plain order. With no swizzle and 16 bytes from chunk to chunk, the
// other seven rows are the same one shifted, and reach 112 bytes past its end.
__device__ __forceinline__ std::uint64_t single_token_descriptor(std::uint32_t address) {
  return (std::uint64_t{1} << 32) | (address + (1 << 16));
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning = 0>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This stops it from moving a use of the
// registers across the neighbouring fence or wait.
template <class Value, int kCount>
__device__ __forceinline__ void pin(Value (&registers)[kCount]) {
#pragma unroll
  for (Value& value : registers) {
    // NOLINTNEXTLINE(bugprone-branch-clone): the constraints differ.
    if constexpr (std::is_same_v<Value, float>) {
      asm volatile("" : "+f"(value));
    } else {
      asm volatile("" : "+r"(value));
    }
  }
}

}  // namespace moeq::cuda::sm90
