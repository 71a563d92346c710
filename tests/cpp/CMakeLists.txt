find_package(GTest REQUIRED)

add_executable(moeq_tests
  checkpoint_test.cpp
  cpu_outlier_test.cpp
  cpu_test.cpp
  gpu_plans_test.cpp
  gpu_rounding_test.cpp
  json_test.cpp
  layer_test.cpp
  numbers_test.cpp
  pack_test.cpp
  parallel_test.cpp
  plan_test.cpp
  runners.cpp
  scale_range_test.cpp
  support.cpp
)
target_compile_options(moeq_tests PRIVATE -O1)
target_link_libraries(moeq_tests PRIVATE moeq_internal GTest::gtest_main)
add_test(NAME moeq_tests COMMAND moeq_tests --gtest_brief=1)
