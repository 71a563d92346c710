set(sources
  core/error.cpp
  core/parallel.cpp
  core/scheme.cpp
  core/tensor.cpp
  quant/activations.cpp
  quant/hadamard.cpp
  quant/quantized_matrix.cpp
  quant/recipe.cpp
  quant/rounding.cpp
  layout/layout.cpp
  layout/pack.cpp
  cpu/float_product.cpp
  cpu/integer_product_avx2.cpp
  cpu/layer.cpp
  cpu/reference_product.cpp
  cuda/plan.cpp
  cuda/workspace.cpp
)
if(with_cuda)
  # The slowest to compile come first.
  list(PREPEND sources
    cuda/gemm_16_bit.cu
    cuda/gemm_fp8.cu
    cuda/gemm_int8.cu
    cuda/gemm_int4_fp8.cu
    cuda/combine.cu
    cuda/quantize.cu
    cuda/sort.cu
    cuda/device.cpp
    cuda/layer.cpp
  )
else()
  list(APPEND sources cuda/no_device.cpp)
endif()

# Everything, with its internal headers: for the binding, the tests and the public library.
add_library(moeq_internal STATIC ${sources})
target_include_directories(moeq_internal PUBLIC . ../include)
target_link_libraries(moeq_internal PUBLIC OpenMP::OpenMP_CXX nlohmann_json::nlohmann_json)
# Unfused arithmetic makes a quantized checkpoint the same bytes on every processor.
target_compile_options(moeq_internal PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-trapping-math;-fno-math-errno>")
set_source_files_properties(cpu/float_product.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
if(with_cuda)
  target_link_libraries(moeq_internal PUBLIC CUDA::cudart_static)
  target_compile_options(moeq_internal PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
endif()
