// What a user asks for by name.
#pragma once

#include <string>

#include "quant/rounding.hpp"

namespace moeq {

struct Recipe {
  // One of the names of Quantization::scheme, in any letter case. An int4 one may end in its group
  // size, as w4a16-g32 does, and then any in -rot.
  static Recipe named(const std::string& name);

  // The source has floats.
  [[nodiscard]] Scheme scheme_for(const MatrixSource& source, bool is_down) const;
  // A source that is quantized already is rounded a second time.
  [[nodiscard]] MatrixSource apply(MatrixSource source, bool is_down) const;

  Scheme scheme;
  Rounding rounding = Rounding::Search;
  int hadamard_block = 1;    // Of down. 0 chooses it from the expert size.
  bool rotates_all = false;  // The other matrices too, in blocks that are chosen for them.
};

}  // namespace moeq
