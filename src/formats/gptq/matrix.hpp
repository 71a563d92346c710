// A module's qweight, qzeros, scales and g_idx. All have the outputs on their last axis, and codes
// are unsigned fields of int32 words.
#pragma once

#include "formats/common/stored_matrix.hpp"

namespace moeq::gptq {

enum class Words : std::uint8_t {
  OfInputs,   // GPTQ: a word of qweight has consecutive inputs, lowest bits first.
  OfOutputs,  // AWQ: it has the outputs 0, 2, 4, 6, 1, 3, 5, 7, and so has one of qzeros.
};

enum class Zeros : std::uint8_t {
  AsTheyAre,
  // GPTQ's first convention: one was subtracted from every field of the whole word, so that a zero
  // point of 0 borrows from its neighbour.
  OneLess,
  // The same, from a tool that is not known to borrow. A zero point of 0 is then ambiguous.
  OneLessWithoutZero,
};

struct Convention {
  Words words = Words::OfInputs;
  Zeros zeros = Zeros::AsTheyAre;
  bool is_symmetric = false;
  bool reorders = false;  // As the settings have it. Where g_idx has values, those tell.
  int bits = 0;
  int group_size = 0;          // 0 for the whole row.
  bool has_overrides = false;  // Of the last two, for some modules. The tensors then tell.
};

// Checks every tensor's dtype and shape. The store must outlive the result.
StoredMatrix open_matrix(const TensorStore& store, Module module, const Convention& convention);

}  // namespace moeq::gptq
