#include "convert/expert_to_round.hpp"

#include "quant/matrix_views.hpp"

namespace moeq {

ExpertToRound::ExpertToRound(const Model& model, int layer, int expert, bool is_written)
    : layer(layer),
      expert(expert),
      has_gate(model.shape().functions[layer].has_gate),
      stored(model.reader().expert(layer, expert).matrices) {
  for (const Projection projection : kProjections) {
    const MatrixSource& source = floats.emplace_back(as_floats(stored[projection]));
    const Recipe* recipe = model.recipe_for(layer, expert, projection);
    if (recipe == nullptr || (projection == kGate && !has_gate)) continue;
    is_quantized = true;
    if (is_written) continue;
    matrices[projection] = std::make_unique<CompensatedMatrix>(
        source, recipe->scheme_for(source, projection == kDown), recipe->rounding);
  }
}

BlockSource ExpertToRound::result() const {
  BlockSource rounded = stored;
  for (const Projection projection : kProjections) {
    if (matrices[projection]) rounded[projection] = matrices[projection]->result();
  }
  if (!has_gate) rounded[kGate] = rounded[kUp];
  return rounded;
}

}  // namespace moeq
