set(sources
  core/buffer.cpp
  core/crc32c.cpp
  core/crew.cpp
  core/error.cpp
  core/expert_function.cpp
  core/numa.cpp
  core/parallel.cpp
  core/scheme.cpp
  core/tensor.cpp
  core/text.cpp
  quant/activations.cpp
  quant/compensation.cpp
  quant/fp4_rounding.cpp
  quant/hadamard.cpp
  quant/matrix_views.cpp
  quant/panel_sweep.cpp
  quant/quantized_matrix.cpp
  quant/recipe.cpp
  quant/rounding.cpp
  layout/layer_layout.cpp
  layout/layout.cpp
  layout/pack.cpp
  layout/sections.cpp
  layout/v1.cpp
  layout/v2.cpp
  io/file.cpp
  io/journal.cpp
  io/json.cpp
  io/key_order.cpp
  io/safetensors.cpp
  io/shard_writer.cpp
  io/source_file.cpp
  io/staged_folder.cpp
  io/tensor_store.cpp
  model/family.cpp
  model/shape.cpp
  model/python_regex.cpp
  model/side_files.cpp
  formats/block_fp8/format.cpp
  formats/common/folder.cpp
  formats/common/fp4_matrix.cpp
  formats/common/module_reader.cpp
  formats/common/reader.cpp
  formats/common/stored_matrix.cpp
  formats/compressed_tensors/engines.cpp
  formats/compressed_tensors/format.cpp
  formats/compressed_tensors/positive_scales.cpp
  formats/compressed_tensors/reader.cpp
  formats/compressed_tensors/scheme.cpp
  formats/compressed_tensors/writer.cpp
  formats/fastdeploy/config.cpp
  formats/fastdeploy/format.cpp
  formats/fastdeploy/mix_quant.cpp
  formats/fastdeploy/paddle_names.cpp
  formats/fastdeploy/reader.cpp
  formats/fastdeploy/writer.cpp
  formats/floats/format.cpp
  formats/gptq/format.cpp
  formats/gptq/matrix.cpp
  formats/modelopt/format.cpp
  formats/mxfp4/format.cpp
  formats/packed/format.cpp
  formats/packed/layer_text.cpp
  formats/packed/kinds.cpp
  formats/packed/reader.cpp
  formats/packed/writer.cpp
  formats/table.cpp
  formats/tensorrt/format.cpp
  convert/completeness.cpp
  convert/expert_to_round.cpp
  convert/model.cpp
  convert/quantizer.cpp
  convert/verification.cpp
  convert/plan.cpp
  convert/widths.cpp
  convert/writer.cpp
  routing/arguments.cpp
  cpu/cache.cpp
  cpu/error_check.cpp
  cpu/exchange.cpp
  cpu/kernels.cpp
  cpu/layer.cpp
  cpu/product.cpp
  cpu/refiner.cpp
  cpu/strip_amx.cpp
  cpu/strip_avx2.cpp
  cpu/strip_avx512.cpp
  cpu/strip_portable.cpp
  cpu/strip_reference.cpp
  cpu/activation.cpp
  cpu/tasks.cpp
  cpu/terms.cpp
  cuda/families.cpp
  cuda/common/estimates.cpp
  cuda/common/workspace.cpp
  cuda/sm80/family.cpp
  cuda/sm80/plan.cpp
  cuda/sm90/family.cpp
  cuda/sm90/plan.cpp
  parallel/balancing.cpp
  parallel/cache_rooms.cpp
  parallel/digest.cpp
  parallel/exchange.cpp
  parallel/placement.cpp
  parallel/shards.cpp
  parallel/slots.cpp
  moe/expert_cache.cpp
  moe/host_experts.cpp
  moe/host_service.cpp
  moe/inspection.cpp
  moe/layer.cpp
  moe/loading.cpp
  moe/router.cpp
  moe/saving.cpp
  moe/shared_experts.cpp
)
if(with_cuda)
  set(kernels
    cuda/sm80/gemm_wide.cu
    cuda/sm80/gemm_middle.cu
    cuda/sm80/gemm_narrow.cu
    cuda/sm80/direct.cu
    cuda/sm80/bare_products.cu
    cuda/common/combine.cu
    cuda/common/quantize.cu
    cuda/common/sort.cu
    cuda/common/exchange.cu
    cuda/common/router.cu
    cuda/common/cache.cu
    cuda/common/digest.cu
    cuda/rounding/round_weights.cu
    cuda/rounding/sweep.cu
  )
  set(sm90_kernels
    cuda/sm90/gemm_int4_half.cu
    cuda/sm90/gemm_fp4.cu
    cuda/sm90/gemm_16_bit.cu
    cuda/sm90/gemm_fp8.cu
    cuda/sm90/gemm_int8.cu
    cuda/sm90/gemm_two_level.cu
    cuda/sm90/gemm_int4_fp8.cu
    cuda/sm90/direct.cu
  )
  # The slowest to compile come first.
  list(PREPEND sources
    ${kernels}
    cuda/common/launcher.cpp
    cuda/rounding/rounder.cpp
    cuda/runtime/device.cpp
    cuda/runtime/pinned.cpp
    cuda/runtime/streams.cpp
    cuda/runtime/upload.cpp
    cuda/sm80/launcher.cpp
  )
  if(with_sm90)
    list(PREPEND sources ${sm90_kernels} cuda/sm90/launcher.cpp cuda/sm90/tensor_map.cpp)
  else()
    set_property(SOURCE cuda/families.cpp PROPERTY COMPILE_DEFINITIONS MOEQ_WITHOUT_SM90)
  endif()
  set_property(SOURCE ${kernels} PROPERTY COMPILE_OPTIONS ${gencode})
  set_property(SOURCE ${sm90_kernels} PROPERTY COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  set_property(SOURCE cuda/rounding/round_weights.cu cuda/rounding/sweep.cu
    APPEND PROPERTY COMPILE_OPTIONS --fmad=false)
  if(MOEQ_DEVELOP)
    # No matrix product may spill a register or index one, on any GPU.
    list(FILTER kernels INCLUDE REGEX sm80)
    set_property(SOURCE ${kernels} ${sm90_kernels} APPEND PROPERTY COMPILE_OPTIONS
      -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  endif()
  list(JOIN architectures , names)
  set_property(SOURCE cuda/runtime/device.cpp
    PROPERTY COMPILE_DEFINITIONS MOEQ_CUDA_ARCHITECTURES="${names}")
else()
  list(APPEND sources cuda/without_cuda.cpp)
endif()

# The one file that sees Boost.
add_library(moeq_pattern OBJECT model/pattern.cpp)
target_include_directories(moeq_pattern PRIVATE . ../include)
target_link_libraries(moeq_pattern PRIVATE boost_regex_headers)

# Everything, with its internal headers: for the binding, the tests and the public library.
add_library(moeq_internal STATIC ${sources} $<TARGET_OBJECTS:moeq_pattern>)
target_include_directories(moeq_internal PUBLIC . ../include)
target_compile_definitions(moeq_internal PRIVATE MOEQ_VERSION="${PROJECT_VERSION}")
target_link_libraries(moeq_internal PUBLIC OpenMP::OpenMP_CXX json_headers)
# Unfused arithmetic makes a quantized checkpoint the same bytes on every processor.
target_compile_options(moeq_internal PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-trapping-math;-fno-math-errno>")
# A weight type that a switch forgets must not compile, in a user's build either.
target_compile_options(moeq_internal PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Werror=switch>" "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Werror=switch>")
if(with_cuda)
  target_link_libraries(moeq_internal PUBLIC CUDA::cudart_static)
  target_compile_options(moeq_internal PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
endif()

# These spend most of their time on the same headers and templates.
set_target_properties(moeq_internal PROPERTIES UNITY_BUILD ${MOEQ_UNITY} UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  if(source MATCHES "^(core|quant|layout|routing)/")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP core)
  elseif(source MATCHES "^(io|model)/")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP io)
  elseif(source MATCHES "^formats/")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP formats)
  elseif(source MATCHES "^(convert|parallel|moe)/")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP convert)
  elseif(source MATCHES "^cuda/.*cpp$" AND NOT source MATCHES "family.cpp$")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP cuda)
  endif()
endforeach()

# With sanitizers GCC takes minutes to optimize a file of kernels, and seconds for any other.
if(MOEQ_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  target_compile_options(moeq_internal PUBLIC -Og)
  target_compile_options(moeq_pattern PRIVATE -O0)
  target_precompile_headers(moeq_internal PRIVATE <nlohmann/json.hpp> <span> <set>)
  set_source_files_properties(cpu/strip_amx.cpp cpu/strip_avx2.cpp cpu/strip_avx512.cpp
    cpu/strip_portable.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)
endif()

# The public API alone. Users need neither our dependencies nor a CUDA compiler.
if(MOEQ_DEVELOP OR NOT SKBUILD)
  add_library(moeq_api OBJECT api/checkpoint.cpp api/layers.cpp api/loaded_layer.cpp api/parallel.cpp)
  target_link_libraries(moeq_api PUBLIC moeq_internal)
  set_target_properties(moeq_api PROPERTIES UNITY_BUILD ${MOEQ_UNITY})
  add_library(moeq SHARED $<TARGET_OBJECTS:moeq_api>)
  add_library(moeq::moeq ALIAS moeq)
  target_link_libraries(moeq PRIVATE moeq_internal)
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  target_link_options(moeq PRIVATE LINKER:--exclude-libs,ALL LINKER:--version-script=${exports})
  target_compile_features(moeq INTERFACE cxx_std_17)
  target_include_directories(moeq PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
  # The public structs have no room to grow, so each minor version has an ABI of its own.
  set_target_properties(moeq PROPERTIES VERSION ${PROJECT_VERSION}
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} LINK_DEPENDS ${exports})

  include(CMakePackageConfigHelpers)
  write_basic_package_version_file(moeqConfigVersion.cmake COMPATIBILITY SameMinorVersion)
  install(TARGETS moeq EXPORT moeq)
  install(DIRECTORY ../include/moeq DESTINATION include)
  install(EXPORT moeq NAMESPACE moeq:: FILE moeqConfig.cmake DESTINATION lib/cmake/moeq)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/moeqConfigVersion.cmake DESTINATION lib/cmake/moeq)
endif()
