#include "cuda/sm80/launcher.hpp"

#include "cuda/common/launcher.hpp"
#include "cuda/sm80/kernels.hpp"

namespace moeq::cuda::sm80 {
namespace {

class Launcher final : public ProductLauncher {
 public:
  Launcher(const Call& call, const Plan& plan, const Gpu& gpu)
      : ProductLauncher(call, gpu), plan_(plan) {}

  void launch_sorted(std::size_t gemm, const MatrixLayout& matrix,
                     const SortedProduct& product) const override {
    const Shape shape = plan_.shapes.at(gemm);
    const GemmOutput& output = product.output;
    const int64_t tiles = max_token_tiles(problem.tokens * problem.top_k, problem.layout.experts(),
                                          plan_.tile_tokens);
    const int64_t items_per_tile = ceil_div(matrix.row_tiles, shape.row_tiles);
    const int threads = shape.row_tiles * kThreadsPerRowTile;
    const GemmArgs args{
        product,
        stages_of(problem.gpu, matrix, shape, plan_.tile_tokens),
        int64_t{product.input.rows} * kPlaneRowBytes,
        threads / 8,
        static_cast<std::uint32_t>(items_per_tile),
        output.dtype != DType::Float32 && output.pitch % 4 == 0 && is_aligned(output.data)};
    const Grid grid{tiles * items_per_tile, threads, room_of_cta(problem.gpu, shape.ctas_per_sm),
                    stream};
    switch (width_for(plan_.tile_tokens, step_of(matrix))) {
      case Width::Narrow: return launch_gemm<Width::Narrow>(matrix, args, grid);
      case Width::Middle: return launch_gemm<Width::Middle>(matrix, args, grid);
      case Width::Wide: return launch_gemm<Width::Wide>(matrix, args, grid);
    }
  }

  // Each kind has a kernel, whose CTAs leave at once unless their choice is of it.
  void launch_direct(std::size_t index, std::span<const DirectProduct> products) const override {
    for (int kind = 0; kind < std::ssize(products); ++kind) {
      const std::vector<MatrixLayout>& matrices = problem.layout.kinds()[kind].matrices;
      const DirectLayout& layout = plan_.direct_layouts.at((kind * matrices.size()) + index);
      launch_direct_kernel(matrices[index], {products[kind], kind, layout},
                           {layout.ctas, layout.teams * kTeamThreads, layout.total_bytes, stream});
    }
  }

 private:
  const Plan& plan_;
};

}  // namespace

void run_layer(const Call& call, const Plan& plan, const Gpu& gpu) {
  launch_layer(call, Launcher(call, plan, gpu), operand_for, plan.tile_tokens, plan.is_direct);
}

}  // namespace moeq::cuda::sm80
