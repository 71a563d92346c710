target_sources(moeq_internal PRIVATE
  block_fp8_reader.cpp
  compressed_tensors_reader.cpp
  compressed_tensors_scheme.cpp
  compressed_tensors_writer.cpp
  engines.cpp
  family.cpp
  fastdeploy_config.cpp
  fastdeploy_reader.cpp
  fastdeploy_writer.cpp
  file.cpp
  journal.cpp
  json.cpp
  key_order.cpp
  mix_quant.cpp
  model.cpp
  module_reader.cpp
  packed_format.cpp
  packed_reader.cpp
  packed_writer.cpp
  paddle_names.cpp
  positive_scales.cpp
  python_regex.cpp
  quantizer.cpp
  reader.cpp
  safetensors.cpp
  shard_writer.cpp
  side_files.cpp
  source_file.cpp
  staged_folder.cpp
  stored_matrix.cpp
  tensor_store.cpp
  verification.cpp
  writer.cpp
)
set_source_files_properties(writer.cpp TARGET_DIRECTORY moeq_internal
  PROPERTIES COMPILE_DEFINITIONS MOEQ_VERSION="${PROJECT_VERSION}")

# The one file that sees Boost.
add_library(moeq_pattern OBJECT pattern.cpp)
target_include_directories(moeq_pattern PRIVATE .. ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(moeq_pattern PRIVATE boost_regex_headers)
target_sources(moeq_internal PRIVATE $<TARGET_OBJECTS:moeq_pattern>)
