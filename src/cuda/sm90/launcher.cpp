#include "cuda/sm90/launcher.hpp"

#include "cuda/common/launcher.hpp"
#include "cuda/sm90/kernels.hpp"

namespace moeq::cuda::sm90 {
namespace {

void launch_by_codec(const GemmLaunch& launch) {
  switch (launch.codec) {
    case Codec::Int4Fp8: return launch_int4_fp8_gemm(launch);
    case Codec::Fp8Fp8:
    case Codec::Fp8Block: return launch_fp8_gemm(launch);
    case Codec::TwoLevel: return launch_two_level_gemm(launch);
    case Codec::Int4Int8:
    case Codec::Int8Int8: return launch_int8_gemm(launch);
    case Codec::Int4Half:
    case Codec::Int4Half64:
    case Codec::Int4Half32:
    case Codec::Int4Half16: return launch_int4_half_gemm(launch);
    case Codec::Mxfp4Half:
    case Codec::Nvfp4Half: return launch_fp4_gemm(launch);
    case Codec::Int8Half:
    case Codec::Fp8Half:
    case Codec::Half:
    case Codec::BFloat: return launch_16_bit_gemm(launch);
  }
}

class Launcher final : public ProductLauncher {
 public:
  Launcher(const Call& call, const Plan& plan, const Gpu& gpu)
      : ProductLauncher(call, gpu), plan_(plan) {}

  void launch_sorted(std::size_t gemm, const MatrixLayout& matrix,
                     const SortedProduct& product) const override {
    const int shape = plan_.shapes.at(gemm);
    const int ctas = grid_ctas(problem, matrix, shape, plan_.tile_tokens);
    const GemmOutput& output = product.output;
    GemmArgs args{product};
    args.prefetch_bytes = product.waits_first ? prefetch_bytes(problem, matrix, shape, ctas) : 0;
    args.stage = StageLayout::of(kShapes[shape], matrix, plan_.tile_tokens,
                                 static_cast<int>(ceil_div(ctas, problem.gpu.sm_count)));
    args.has_map = plan_.tile_tokens > kMaxUnstagedTokens && output.dtype != DType::Float32 &&
                   output.pitch % 8 == 0 && is_aligned(output.data);
    if (args.has_map) {
      const int rows = problem.layout.is_dense() ? product.routing.dense_rows : product.input.rows;
      args.output_map = map_output(output, rows, matrix.outputs_per_tile());
    }
    launch_by_codec({args, codec_of(matrix), shape, ctas, stream});
  }

  void launch_direct(std::size_t index, std::span<const DirectProduct> products) const override {
    const LayerLayout& layout = problem.layout;
    const auto for_kind = [&](int kind) {
      return DirectArgs{
          products[kind],
          DirectLayout::of(layout.kinds()[kind].matrices[index], layout.function().has_biases,
                           choices_worth(problem), problem.gpu.sm_count),
          plan_.direct_delay_nanoseconds};
    };
    if (layout.is_mixed()) {
      const std::optional<MixedKinds> kinds = mixed_kinds(layout, index);
      if (!kinds) fail("no direct kernel was built for these kinds");
      MixedArgs mixed{*kinds, SharedChoices::of(problem), for_kind(kinds->usual)};
      for (std::size_t i = 0; i < mixed.wide.size(); ++i) {
        if (kinds->wide[i] >= 0) mixed.wide[i] = for_kind(kinds->wide[i]);
      }
      return launch_mixed_direct(mixed, stream);
    }
    launch_uniform_direct(for_kind(0), stream);
  }

 private:
  const Plan& plan_;
};

}  // namespace

void run_layer(const Call& call, const Plan& plan, const Gpu& gpu) {
  launch_layer(call, Launcher(call, plan, gpu), operand_for, plan.tile_tokens, plan.is_direct);
}

}  // namespace moeq::cuda::sm90
