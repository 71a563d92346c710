# Builds as part of moeq, or alone against an installed one.
cmake_minimum_required(VERSION 3.25)
project(moeq_example LANGUAGES CXX)

if(NOT TARGET moeq::moeq)
  find_package(moeq REQUIRED)
endif()
add_executable(run_experts run_experts.cpp)
target_link_libraries(run_experts PRIVATE moeq::moeq)
