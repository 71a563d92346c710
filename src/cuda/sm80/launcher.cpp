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
      const BlockLayout& block = problem.layout.kinds()[kind];
      const MatrixLayout& matrix = block.matrices[index];
      DirectArgs args{products[kind], kind, direct_layout(problem, matrix)};
      if (&matrix != &block.last()) {
        const MatrixLayout& down = block.last();
        const int row_bytes = static_cast<int>(down.column_tiles) * down.tile_bytes;
        static const int most = std::getenv("X_HEAD") ? std::atoi(std::getenv("X_HEAD")) : 16384;
        args.next = {down.offset, static_cast<int>(down.row_tiles), row_bytes,
                     std::min(row_bytes, most), std::max(0, (int)(matrix.column_tiles + 1) / 2 * 2 - (std::getenv("X_LEAD") ? std::atoi(std::getenv("X_LEAD")) : 8))};
      }
      launch_direct_kernel(matrix, args,
                           {problem.tokens * problem.top_k * args.layout.ctas_per_choice,
                            args.layout.teams * kTeamThreads, room_of_cta(problem.gpu, 1), stream});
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
