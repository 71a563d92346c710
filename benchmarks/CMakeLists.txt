if(with_cuda)
  add_executable(moeq_tune tune.cpp)
  target_link_libraries(moeq_tune PRIVATE moeq_internal)
endif()
