// Between the plain form and packed blocks. Nothing here changes a number.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "layout/layout.hpp"
#include "quant/quantized_matrix.hpp"

namespace moeq {

// The matrices of one block: gate, up and down, or a dense one alone.
using BlockSource = std::vector<MatrixSource>;

BlockLayout layout_of(const BlockSource& source, const ExpertFunction& function = {});

// Writes every byte of the block, on all cores.
void pack_block(const BlockSource& source, const BlockLayout& layout, std::byte* block,
                std::span<const float> biases = {});

// Views of a block, which must outlive them. They can be read from any row. A gated matrix gives
// two.
std::vector<MatrixSource> unpack_matrix(const MatrixLayout& layout, const std::byte* block,
                                        const std::string& name);
BlockSource unpack_block(const BlockLayout& layout, const std::byte* block,
                         const std::string& name);
// The schemes and sizes alone, of a block whose bytes are not at hand.
BlockSource describe_block(const BlockLayout& layout, const std::string& name,
                           const decltype(MatrixSource::read)& read);

// Zero unless the scheme has one.
float input_scale_of(const MatrixLayout& layout, const std::byte* block);

// Position i of a packed row holds this input. Empty unless the scheme is reordered.
std::span<const std::int32_t> input_order_of(const MatrixLayout& layout, const std::byte* block);

// Refuses a block whose contents could lead a kernel out of bounds.
void check_block(const BlockLayout& layout, const std::byte* block);

}  // namespace moeq
