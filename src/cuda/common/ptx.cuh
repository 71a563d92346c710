// Thin wrappers of instructions. Shared memory is addressed by 32-bit offsets.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "core/float_formats.hpp"

namespace moeq::cuda {

using std::uint32_t;

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// Code for earlier GPUs has no dependent launches, and converts FP8 with plain instructions.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr bool kIsBeforeHopper = true;
#else
inline constexpr bool kIsBeforeHopper = false;
#endif

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint32_t shared_start() {
  extern __shared__ __align__(1024) std::byte shared[];
  return shared_address(shared);
}

// A value that has passed through a shuffle stays in its register. Otherwise every turn of a loop
// may compute it anew.
__device__ __forceinline__ uint32_t keep(uint32_t value) {
  return __shfl_xor_sync(kAllLanes, value, 0);
}

// These loads are volatile, which keeps them in order: see sm90's Ring::load_key.
__device__ __forceinline__ uint4 load_shared_16(uint32_t address) {
  uint4 value;
  asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address));
  return value;
}

__device__ __forceinline__ float2 load_shared_floats(uint32_t address) {
  float2 value;
  asm volatile("ld.volatile.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(value.x), "=f"(value.y)
               : "r"(address));
  return value;
}

__device__ __forceinline__ uint32_t load_shared_4(uint32_t address) {
  uint32_t value = 0;
  asm volatile("ld.volatile.shared.u32 %0, [%1];" : "=r"(value) : "r"(address));
  return value;
}

__device__ __forceinline__ uint32_t load_shared_2(uint32_t address) {
  uint32_t value = 0;
  asm volatile("ld.volatile.shared.u16 %0, [%1];" : "=r"(value) : "r"(address));
  return value;
}

__device__ __forceinline__ int load_shared_signed_byte(uint32_t address) {
  int value = 0;
  asm volatile("ld.volatile.shared.s8 %0, [%1];" : "=r"(value) : "r"(address));
  return value;
}

__device__ __forceinline__ void store_shared_16(uint32_t address, uint4 value) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

__device__ __forceinline__ void store_shared_8(uint32_t address, uint2 value) {
  asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(value.x), "r"(value.y)
               : "memory");
}

__device__ __forceinline__ void store_shared_4(uint32_t address, uint32_t value) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

// Predicated, since branches would split the epilogue up.
__device__ __forceinline__ void store_global_if(bool condition, float* target, float value) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.u32 wanted, %0, 0;\n"
      "@wanted st.global.f32 [%1], %2;\n"
      "}" ::"r"(static_cast<uint32_t>(condition)),
      "l"(target), "f"(value));
}

__device__ __forceinline__ void store_global_if(bool condition, std::uint16_t* target,
                                                std::uint16_t value, std::uint64_t cache_policy) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.u32 wanted, %0, 0;\n"
      "@wanted st.global.L2::cache_hint.u16 [%1], %2, %3;\n"
      "}" ::"r"(static_cast<uint32_t>(condition)),
      "l"(target), "h"(value), "l"(cache_policy));
}

__device__ __forceinline__ void store_global_16(std::byte* target, const uint32_t* words,
                                                std::uint64_t cache_policy) {
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(target),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(cache_policy));
}

// Drops a line of 128 bytes from the cache without writing it to memory. Its contents are lost.
__device__ __forceinline__ void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// Asks the L2 cache for a line, which is safe even while an earlier kernel writes it.
__device__ __forceinline__ void prefetch_line(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

__device__ __forceinline__ void start_copy_16(uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

__device__ __forceinline__ void start_copy_16_if(bool condition, uint32_t target,
                                                 const void* source) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.u32 wanted, %0, 0;\n"
      "@wanted cp.async.cg.shared.global [%1], [%2], 16;\n"
      "}" ::"r"(static_cast<uint32_t>(condition)),
      "r"(target), "l"(source)
      : "memory");
}

__device__ __forceinline__ void finish_copies_16() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Data that is read once should leave the L2 cache before the activations do.
__device__ __forceinline__ std::uint64_t load_policy(bool read_once) {
  std::uint64_t policy = 0;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// Data that the cache keeps is not written to memory, where it would interrupt the weights.
__device__ __forceinline__ std::uint64_t store_policy(bool stays_in_cache) {
  if (!stays_in_cache) return load_policy(false);
  std::uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Barrier 0 is the whole CTA's.
__device__ __forceinline__ void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Dependent launch: the next kernel may start once every CTA has allowed it to, and must wait
// before it touches anything that this one reads or writes.
__device__ __forceinline__ void allow_next_kernel() {
  if constexpr (!kIsBeforeHopper) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

__device__ __forceinline__ void wait_for_previous_kernel() {
  if constexpr (!kIsBeforeHopper) asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ __forceinline__ uint32_t nanoseconds() {
  uint32_t time = 0;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(time));
  return time;
}

// Once a kernel has waited before it allows the next one, all that comes after it may read
// what earlier kernels wrote, even while its own predecessor runs. That is the routing, the
// addresses and the weights.
__device__ __forceinline__ void start_kernel(bool waits_first) {
  if (waits_first) wait_for_previous_kernel();
  allow_next_kernel();
}

// Byte `index` with its sign extended.
__device__ __forceinline__ uint32_t signed_byte(uint32_t word, int index) {
  uint32_t extended = 0;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"((0x1111 * index) + 0x8880));
  return extended;
}

// Written as an expression, the compiler would factor it, and add an instruction to each use.
__device__ __forceinline__ uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t sum = 0;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}

// The larger of the two, or NaN if either is.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float larger = 0;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t packed = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

__device__ __forceinline__ uint32_t pack_fp16(float low, float high) {
  uint32_t packed = 0;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

__device__ __forceinline__ float2 unpack_bf16(uint32_t packed) {
  return {__uint_as_float(packed << 16), __uint_as_float(packed & 0xFFFF0000)};
}

__device__ __forceinline__ float2 unpack_fp16(uint32_t packed) {
  float2 values;
  asm("{\n"
      ".reg .b16 low, high;\n"
      "mov.b32 {low, high}, %2;\n"
      "cvt.f32.f16 %0, low;\n"
      "cvt.f32.f16 %1, high;\n"
      "}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(packed));
  return values;
}

// Four values, saturated, the first in the lowest byte.
__device__ __forceinline__ uint32_t pack_fp8(const float* values) {
  uint32_t packed = 0;
  if constexpr (kIsBeforeHopper) {
#pragma unroll
    for (int i = 0; i < 4; ++i) packed |= uint32_t{float_to_fp8(values[i])} << (8 * i);
  } else {
    asm("{\n"
        ".reg .b16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "mov.b32 %0, {low, high};\n"
        "}"
        : "=r"(packed)
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  }
  return packed;
}

__device__ __forceinline__ uint32_t pack_int8(const float* values) {
  uint32_t packed = 0;
  asm("{\n"
      ".reg .b32 high;\n"
      "cvt.pack.sat.s8.s32.b32 high, %4, %3, 0;\n"
      "cvt.pack.sat.s8.s32.b32 %0, %2, %1, high;\n"
      "}"
      : "=r"(packed)
      : "r"(__float2int_rn(values[0])), "r"(__float2int_rn(values[1])),
        "r"(__float2int_rn(values[2])), "r"(__float2int_rn(values[3])));
  return packed;
}

// a * b + c on pairs of fp16.
__device__ __forceinline__ uint32_t fma_fp16(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ __forceinline__ uint32_t multiply_fp16(uint32_t a, uint32_t b) {
  uint32_t result = 0;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

// As an operand of the two above, it takes no instruction.
__device__ __forceinline__ uint32_t negated_fp16(uint32_t pair) {
  asm("neg.f16x2 %0, %0;" : "+r"(pair));
  return pair;
}

// One half of a pair in both halves, which likewise takes none.
__device__ __forceinline__ uint32_t both_fp16(uint32_t pair, bool high) {
  uint32_t result = 0;
  if (high) {
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b};}" : "=r"(result) : "r"(pair));
  } else {
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a};}" : "=r"(result) : "r"(pair));
  }
  return result;
}

// (bits & mask) ^ flip, in one instruction.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flip) {
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flip));
  return result;
}

// Bytes 1 and 3 of `word`, each below that byte of `high`. With the operands the other way round,
// ptxas makes a constant `high` the immediate, and moves the selector to a register for every use.
__device__ __forceinline__ uint32_t odd_bytes_under(uint32_t word, uint32_t high) {
  uint32_t result = 0;
  asm("prmt.b32 %0, %1, %2, 0x3715;" : "=r"(result) : "r"(high), "r"(word));
  return result;
}

// Bytes 0 and 2, from FP8 to fp16, if the others are zero and none is NaN. Seven bits up, a byte is
// the fp16 number 2^-8 times its value, once an addition has carried its sign to the top:
//
//   0 s e e e e m m m 0...   +   0 1 0...   =   s ? e e e e m m m 0...
__device__ __forceinline__ uint32_t widen_spread_fp8(uint32_t bytes) {
  return multiply_fp16(((bytes << 7) + 0x40004000) & 0xBF80BF80, 0x5C005C00);
}

// The two lowest bytes, from FP8 to fp16.
__device__ __forceinline__ uint32_t widen_fp8_pair(uint32_t bytes) {
  if constexpr (kIsBeforeHopper) {
    return widen_spread_fp8(__byte_perm(bytes, 0, 0x4140));
  } else {
    uint32_t pair = 0;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<std::uint16_t>(bytes)));
    return pair;
  }
}

// Four FP8 values as two pairs of fp16: bytes 0 and 2, and bytes 1 and 3.
__device__ __forceinline__ uint2 widen_fp8(uint32_t bytes) {
  if constexpr (kIsBeforeHopper) {
    return {widen_spread_fp8(bytes & 0x00FF00FF), widen_spread_fp8(__byte_perm(bytes, 0, 0x4341))};
  } else {
    const uint32_t paired = __byte_perm(bytes, 0, 0x3120);
    return {widen_fp8_pair(paired), widen_fp8_pair(paired >> 16)};
  }
}

// Four values rounded to FP8, as widen_fp8 gives them. NaN may become any number.
__device__ __forceinline__ uint2 round_to_wide_fp8(const float* values) {
  if constexpr (kIsBeforeHopper) {
    return {pack_fp16(round_to_fp8(values[0]), round_to_fp8(values[2])),
            pack_fp16(round_to_fp8(values[1]), round_to_fp8(values[3]))};
  } else {
    return widen_fp8(pack_fp8(values));
  }
}

// Four int8 values as fp16, paired like widen_fp8's, plus `offset` + 1152. The fp16 number 0x6400 +
// n is 1024 + n, so a byte with its sign bit flipped becomes its value plus 1152.
__device__ __forceinline__ uint2 widen_int8(uint32_t bytes, uint32_t offset = 0xE480E480) {
  constexpr uint32_t kOnes = 0x3C003C00;
  return {fma_fp16(mask_and_flip(bytes, 0x00FF00FF, 0x64806480), kOnes, offset),
          fma_fp16(mask_and_flip(bytes >> 8, 0x00FF00FF, 0x64806480), kOnes, offset)};
}

}  // namespace moeq::cuda
