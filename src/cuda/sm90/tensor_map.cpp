#include <array>

#include "cuda/sm90/kernels.hpp"

namespace moeq::cuda::sm90 {

CUtensorMap map_output(const GemmOutput& output, int rows, int outputs_per_tile) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const std::array<cuuint64_t, 2> sizes = {static_cast<cuuint64_t>(output.columns),
                                           static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = cuuint64_t{2} * output.pitch;
  const std::array<cuuint32_t, 2> box = {static_cast<cuuint32_t>(outputs_per_tile), kRowAlignment};
  const std::array<cuuint32_t, 2> steps = {1, 1};
  CUtensorMap map{};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, output.data, sizes.data(), &row_bytes,
             box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             outputs_per_tile == kTileRows ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    fail("CUDA failed while describing an output: error ", static_cast<int>(result));
  }
  return map;
}

}  // namespace moeq::cuda::sm90
