// What to do about a GPU that CUDA cannot run our kernels on. Versions are CUDA's: 13000 is 13.0.
#pragma once

#include <string>

#include "core/text.hpp"

namespace moeq::cuda {

inline std::string version_text(int version) {
  return concat(version / 1000, ".", version % 1000 / 10);
}

// Machine code runs with any driver of its major version, but PTX needs the minor one too.
inline std::string advice_on_driver(int driver, int built_with, bool needs_ptx) {
  const int least = needs_ptx ? built_with : built_with / 1000 * 1000;
  if (driver == 0)
    return concat("found no NVIDIA driver, expected one for CUDA ", version_text(least),
                  " or later");
  return concat("found an NVIDIA driver for CUDA ", version_text(driver), ", expected one for ",
                version_text(least), " or later; update it, or build moeq with an earlier CUDA");
}

}  // namespace moeq::cuda
