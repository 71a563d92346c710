find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS binding.cpp bind_cache.cpp bind_matrices.cpp
  bind_parallel.cpp bind_writing.cpp)
target_link_libraries(_core PRIVATE moeq_internal)
set_target_properties(_core PROPERTIES UNITY_BUILD ${MOEQ_UNITY})
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION moeq COMPONENT python)
  install(FILES moeq_lm_eval.pth DESTINATION . COMPONENT python)
  # A process loads one library of a name. So with PyTorch's copy first in the path, and ours under
  # the same name, the two share their threads whichever is imported first.
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib;$ORIGIN/lib")
  if(MOEQ_BUNDLE_OPENMP)
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libgomp.so.1
      OUTPUT_VARIABLE openmp OUTPUT_STRIP_TRAILING_WHITESPACE)
    file(REAL_PATH ${openmp} openmp)
    install(FILES ${openmp} DESTINATION moeq/lib RENAME libgomp.so.1 COMPONENT python)
  endif()
else()
  # Beside the Python sources, so that PYTHONPATH=python is the whole package.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/moeq)
endif()
