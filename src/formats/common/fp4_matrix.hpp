// Reading MXFP4 and NVFP4. Every format has two codes in a byte, the even input's in the low
// nibble.
#pragma once

#include "formats/common/stored_matrix.hpp"

namespace moeq {

struct Fp4Storage {
  std::string codes;
  std::string scales;
  std::string tensor_scale;  // Empty for MXFP4.
  bool divides = false;      // By the tensor scale.
  std::string input_scale;   // That of FP4 activations, which stay at 16 bits. It may be absent.
};

inline constexpr const char* kFp4ActivationsNote =
    "The checkpoint declares FP4 activations. They stay at 16 bits, which loses less.";

// Checks every tensor's dtype and shape. The store must outlive the result.
StoredMatrix open_fp4(const TensorStore& store, Module module, const Fp4Storage& storage);

}  // namespace moeq
