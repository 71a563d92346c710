#include "cpu/refiner.hpp"

#include "core/cpu_features.hpp"

namespace moeq::cpu {
namespace {

MOEQ_VECTORIZED void add(StripSums& __restrict sums, const StripSums& __restrict more) {
  for (int i = 0; i < kTileRows; ++i) sums[i] += more[i];
}

}  // namespace

Refiner::Refiner(const Product& product, const std::byte* block,
                 std::span<const std::byte* const> inputs, ErrorCheck check, Read read)
    : product_(product),
      block_(block),
      inputs_(inputs),
      read_(std::move(read)),
      check_(std::move(check)) {
  const TermFormat format = product.term_format();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    levels_[i] = check_.level_of(format.errors(inputs[i]), format.norms(inputs[i]));
  }
}

void Refiner::refine(int64_t row_tile, const StripSums& largest_scales, StripSums* sums) {
  const std::size_t count = inputs_.size();
  check_.start_strip(row_tile, largest_scales);
  const std::uint64_t doubtful = check_.doubtful(sums, std::span(levels_).first(count));
  if (doubtful == 0) return;

  const TermFormat format = product_.term_format();
  std::array<Norms, kMaxStripInputs> all{};
  // The other inputs get norms of zero, which pass.
  const auto norms_of = [&](std::uint64_t which, const auto& of_input) {
    for (std::size_t i = 0; i < count; ++i) all[i] = has_bit(which, i) ? of_input(i) : Norms{};
    return std::span(all).first(count);
  };
  std::uint64_t pending = check_.too_coarse(
      sums, norms_of(doubtful, [&](std::size_t i) { return format.errors(inputs_[i]); }));
  for (std::size_t index = 0; pending != 0; ++index) {
    const auto errors =
        norms_of(pending, [&](std::size_t i) { return format.errors(later_term(i, index)); });
    add_terms(row_tile, pending, index, sums);
    pending = check_.too_coarse(sums, errors);
  }
  const std::uint64_t magnified = check_.magnifying(
      sums, norms_of(doubtful, [&](std::size_t i) { return format.norms(inputs_[i]); }));
  for (std::size_t i = 0; i < count; ++i) magnifying_[i] += has_bit(magnified, i) ? 1 : 0;
}

const std::byte* Refiner::later_term(std::size_t input, std::size_t index) {
  later_.resize(inputs_.size());
  auto& [rest, terms] = later_[input];
  if (index < terms.size()) return terms[index].data();

  const TermFormat format = product_.term_format();
  std::vector<std::byte> term(format.bytes());
  if (terms.empty()) {
    rest.resize(product_.padded_columns());
    read_(input, std::span(rest).first(product_.matrix().columns));
    product_.prepare(block_, rest, term.data());
  }
  format.take(rest, terms.empty() ? inputs_[input] : terms.back().data(), term.data());
  return terms.emplace_back(std::move(term)).data();
}

// Tile by tile, so that inputs with outliers in the same place share the decoding.
void Refiner::add_terms(int64_t row_tile, std::uint64_t pending, std::size_t index,
                        StripSums* sums) {
  const TermFormat format = product_.term_format();
  std::array<const std::byte*, kMaxStripInputs> inputs{};
  std::array<StripSums*, kMaxStripInputs> targets{};
  std::array<StripSums, kMaxStripInputs> products;  // NOLINT(*-member-init): multiply sets them.
  for (int64_t tile = 0; tile < format.tiles; ++tile) {
    std::size_t count = 0;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (!has_bit(pending, i)) continue;
      inputs[count] = format.tile(later_[i].terms[index].data(), tile);
      if (inputs[count] != nullptr) targets[count++] = sums + i;
    }
    if (count == 0) continue;
    product_.multiply_tile(block_, row_tile, tile, std::span(inputs).first(count), products.data());
    for (std::size_t i = 0; i < count; ++i) add(*targets[i], products[i]);
  }
}

}  // namespace moeq::cpu
