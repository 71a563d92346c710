# Builds as part of moeq, or alone against an installed one.
cmake_minimum_required(VERSION 3.25)
project(moeq_example LANGUAGES CXX)

if(NOT TARGET moeq::moeq)
  find_package(moeq REQUIRED)
endif()
# The headers need no more than C++17.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
foreach(example run_experts engine)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE moeq::moeq)
  target_compile_options(${example} PRIVATE -pedantic-errors)
endforeach()
