# Turns MOEQ_CUDA_ARCHITECTURES into `gencode`, for the kernels that every GPU runs, and `with_sm90`.
#
# Their code is translated twice: for compute_80, and for compute_90, which has dependent launches
# and FP8 conversions. A Hopper can run both, so every GPU gets instructions that were tested. "ptx"
# stands for compute_80's PTX, which the driver compiles for any GPU that has no machine code.
string(REPLACE "," ";" architectures "${MOEQ_CUDA_ARCHITECTURES}")
if(NOT architectures)
  set(architectures 80 86 89 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100 120)
  endif()
  list(APPEND architectures ptx)
endif()

set(gencode)
foreach(architecture IN LISTS architectures)
  if(architecture STREQUAL ptx)
    list(APPEND gencode -gencode=arch=compute_80,code=compute_80)
  elseif(NOT architecture MATCHES "^[0-9]+$" OR architecture LESS 80)
    message(FATAL_ERROR "MOEQ_CUDA_ARCHITECTURES: found '${architecture}', "
      "expected a compute capability from 80 on, or ptx")
  elseif(architecture LESS 90)
    list(APPEND gencode -gencode=arch=compute_80,code=sm_${architecture})
  else()
    list(APPEND gencode -gencode=arch=compute_90,code=sm_${architecture})
  endif()
endforeach()

set(with_sm90 OFF)
if(90 IN_LIST architectures)
  set(with_sm90 ON)
endif()
