find_package(GTest REQUIRED)

add_executable(moeq_tests
  api/api_test.cpp
  core/threads_test.cpp
  cpu/cpu_test.cpp
  cpu/outlier_test.cpp
  cuda/cards_test.cpp
  cuda/gpu_plans_test.cpp
  cuda/gpu_rounding_test.cpp
  cuda/gpu_router_test.cpp
  cuda/gpu_sweep_test.cpp
  cuda/sm90_plan_test.cpp
  io/json_test.cpp
  io/shard_test.cpp
  layout/pack_test.cpp
  moe/cache_test.cpp
  moe/layer_test.cpp
  moe/scale_range_test.cpp
  parallel/parallel_test.cpp
  parallel/rooms_test.cpp
  quant/numbers_test.cpp
  support/runners.cpp
  support/support.cpp
)
target_include_directories(moeq_tests PRIVATE .)
target_compile_options(moeq_tests PRIVATE -O1)
target_link_libraries(moeq_tests PRIVATE moeq_api GTest::gtest_main)
target_compile_definitions(moeq_tests PRIVATE MOEQ_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
set_target_properties(moeq_tests PROPERTIES UNITY_BUILD ${MOEQ_UNITY} UNITY_BUILD_BATCH_SIZE 12)
add_test(NAME moeq_tests COMMAND moeq_tests --gtest_brief=1)
