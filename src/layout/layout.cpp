#include "layout/layout.hpp"

#include "core/error.hpp"
#include "layout/v2.hpp"

namespace moeq {
namespace {

BlockLayout back_to_back(std::vector<MatrixLayout> matrices, const ExpertFunction& function = {}) {
  BlockLayout block{std::move(matrices), 0, function};
  int64_t start = round_up(block.biases() * int64_t{sizeof(float)}, kBlockAlignment);
  for (MatrixLayout& matrix : block.matrices) {
    matrix.ends_in_function = block.matrices.size() == 2 && &matrix != &block.last();
    matrix.ends_in_swiglu = matrix.gated && function.is_swiglu();
    matrix.offset += start;
    matrix.input_scale_offset += start;
    matrix.input_order_offset += start;
    matrix.end += start;
    start = round_up(matrix.end, kBlockAlignment);
  }
  block.bytes = start;
  return block;
}

}  // namespace

MatrixLayout lay_out_newest(const Scheme& scheme, int64_t rows, int64_t columns, bool gated) {
  return v2::lay_out(scheme, rows, columns, gated);
}

BlockLayout BlockLayout::expert(const std::array<Scheme, 3>& schemes, int64_t hidden,
                                int64_t intermediate, bool fused, const ExpertFunction& function,
                                LayOut lay_out) {
  function.require_runnable();
  if (fused && !function.has_gate)
    fail("found a fused gate, expected none in ", function.describe());
  if ((fused || !function.has_gate) && schemes[kGate] != schemes[kUp]) {
    fail("found gate as ", schemes[kGate].describe(), " fused with up as ", schemes[kUp].describe(),
         ", expected one scheme");
  }
  std::vector<MatrixLayout> matrices;
  matrices.push_back(lay_out(schemes[kGate], intermediate, hidden, fused));
  if (!fused && function.has_gate)
    matrices.push_back(lay_out(schemes[kUp], intermediate, hidden, false));
  matrices.push_back(lay_out(schemes[kDown], hidden, intermediate, false));
  return back_to_back(std::move(matrices), function);
}

BlockLayout BlockLayout::dense(const Scheme& scheme, int64_t rows, int64_t columns,
                               LayOut lay_out) {
  return back_to_back({lay_out(scheme, rows, columns, false)});
}

const MatrixLayout& BlockLayout::matrix_of(Projection projection) const {
  if (projection == kDown) return last();
  return matrices[projection == kUp ? matrices.size() - 2 : 0];
}

}  // namespace moeq
