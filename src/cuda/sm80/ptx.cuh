// Thin wrappers of the instructions that only this family uses.
#pragma once

#include "cuda/common/mma.cuh"
#include "cuda/common/ptx.cuh"

namespace moeq::cuda::sm80 {

// Four matrices of 8 rows by 16 bytes. Lane 8m + i names row i of matrix m.
__device__ __forceinline__ uint4 load_matrices(uint32_t address) {
  uint4 matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.x), "=r"(matrices.y), "=r"(matrices.z), "=r"(matrices.w)
               : "r"(address));
  return matrices;
}

// Of an 8 x 8 matrix of 16-bit values, in which lane 4r + c has columns 2c and 2c + 1 of row r.
__device__ __forceinline__ uint32_t transposed(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

__device__ __forceinline__ void store_global_8_if(bool condition, void* target, uint2 value,
                                                  std::uint64_t cache_policy) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.u32 wanted, %0, 0;\n"
      "@wanted st.global.L2::cache_hint.v2.u32 [%1], {%2, %3}, %4;\n"
      "}" ::"r"(static_cast<uint32_t>(condition)),
      "l"(target), "r"(value.x), "r"(value.y), "l"(cache_policy));
}

__device__ __forceinline__ void end_group_of_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// The instruction has its number in it. Waiting for more than is asked does no harm.
__device__ __forceinline__ void wait_for_copies(int still_running) {
  asm volatile("cp.async.wait_group 4;" ::: "memory");
  if (still_running >= 4) return;
  asm volatile("cp.async.wait_group 2;" ::: "memory");
  if (still_running >= 2) return;
  asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (still_running == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
}

}  // namespace moeq::cuda::sm80
