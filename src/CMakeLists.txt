set(sources
  core/buffer.cpp
  core/crc32c.cpp
  core/error.cpp
  core/parallel.cpp
  core/scheme.cpp
  core/tensor.cpp
  core/text.cpp
  layout/layout.cpp
  layout/pack.cpp
  cpu/error_check.cpp
  cpu/exchange.cpp
  cpu/kernels.cpp
  cpu/layer.cpp
  cpu/product.cpp
  cpu/refiner.cpp
  cpu/strip_avx2.cpp
  cpu/strip_avx512.cpp
  cpu/strip_portable.cpp
  cpu/strip_reference.cpp
  cpu/swiglu.cpp
  cpu/tasks.cpp
  cpu/terms.cpp
  cuda/plan.cpp
  cuda/workspace.cpp
  moe/arguments.cpp
  moe/balancing.cpp
  moe/digest.cpp
  moe/exchange.cpp
  moe/inspection.cpp
  moe/layer.cpp
  moe/loading.cpp
  moe/placement.cpp
  moe/slots.cpp
)
if(with_cuda)
  # The slowest to compile come first.
  list(PREPEND sources
    cuda/gemm_16_bit.cu
    cuda/gemm_fp8.cu
    cuda/gemm_int8.cu
    cuda/gemm_int4_fp8.cu
    cuda/direct.cu
    cuda/combine.cu
    cuda/quantize.cu
    cuda/sort.cu
    cuda/exchange.cu
    cuda/digest.cu
    cuda/round_weights.cu
    cuda/device.cpp
    cuda/layer.cpp
    cuda/rounder.cpp
    cuda/upload.cpp
  )
  set_source_files_properties(cuda/round_weights.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
else()
  list(APPEND sources cuda/no_device.cpp)
endif()

# Everything, with its internal headers: for the binding, the tests and the public library.
add_library(moeq_internal STATIC ${sources})
add_subdirectory(quant)
add_subdirectory(checkpoint)
target_include_directories(moeq_internal PUBLIC . ../include)
target_link_libraries(moeq_internal PUBLIC OpenMP::OpenMP_CXX nlohmann_json::nlohmann_json)
# Unfused arithmetic makes a quantized checkpoint the same bytes on every processor.
target_compile_options(moeq_internal PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-trapping-math;-fno-math-errno>")
if(with_cuda)
  target_link_libraries(moeq_internal PUBLIC CUDA::cudart_static)
  target_compile_options(moeq_internal PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
endif()

# With sanitizers GCC takes minutes to optimize a file of kernels, and seconds for any other.
if(MOEQ_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  target_compile_options(moeq_internal PUBLIC -Og)
  target_precompile_headers(moeq_internal PRIVATE <nlohmann/json.hpp> <span> <set>)
  set_source_files_properties(cpu/strip_avx2.cpp cpu/strip_avx512.cpp cpu/strip_portable.cpp
    PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)
endif()

# The public API alone. Users need neither our dependencies nor a CUDA compiler.
if(MOEQ_DEVELOP OR NOT SKBUILD)
  add_library(moeq SHARED moe/public_api.cpp)
  add_library(moeq::moeq ALIAS moeq)
  target_link_libraries(moeq PRIVATE moeq_internal)
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  target_link_options(moeq PRIVATE LINKER:--exclude-libs,ALL LINKER:--version-script=${exports})
  target_compile_features(moeq PUBLIC cxx_std_20)
  target_include_directories(moeq PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
  set_target_properties(moeq PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${exports})

  include(CMakePackageConfigHelpers)
  write_basic_package_version_file(moeqConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  install(TARGETS moeq EXPORT moeq)
  install(DIRECTORY ../include/moeq DESTINATION include)
  install(EXPORT moeq NAMESPACE moeq:: FILE moeqConfig.cmake DESTINATION lib/cmake/moeq)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/moeqConfigVersion.cmake DESTINATION lib/cmake/moeq)
endif()
