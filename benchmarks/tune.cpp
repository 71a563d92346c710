// Times the tile plans of a layer, stage by stage. Each family's cost model is fitted to its
// output, and a star marks what that model chooses. Every plan must give the same bits.
//
//   moeq_tune SCHEME HIDDEN INTERMEDIATE EXPERTS TOP_K TOKENS...
//   moeq_tune SCHEME INPUTS OUTPUTS dense 1 TOKENS...
//
// The scheme may also be `awq`, as in such checkpoints with groups of 32. It may end in +static,
// +order, +hadamard512, +bf16 for one expert, +wideN for one in N in W8A8, +shared for a shared
// one in bf16, or +gpt-oss for that model's function and biases.
// After a number of tokens, a colon leaves out all plans but the chosen one.
#include <algorithm>
#include <chrono>
#include <climits>
#include <cstdio>
#include <numeric>
#include <random>
#include <span>
#include <thread>

#include "core/crc32c.hpp"
#include "core/error.hpp"
#include "core/tensor.hpp"
#include "cuda/common/workspace.hpp"
#include "cuda/families.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/launch.hpp"
#include "layout/pack.hpp"
#include "quant/recipe.hpp"

namespace moeq::cuda {
namespace {

constexpr int kDenseCopies = 16;  // Together they do not fit into the cache.
constexpr ExpertFunction kGptOss = {
    .alpha = 1.702F, .gate_limit = 7, .up_limit = 7, .up_offset = 1, .has_biases = true};

std::vector<std::uint16_t> normal_bf16(int64_t count, float deviation) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> pattern(std::min<int64_t>(count, 1000003));
  for (float& value : pattern) value = normal(random);
  std::vector<std::uint16_t> values(count);
  for (int64_t first = 0; first < count; first += std::ssize(pattern)) {
    narrow(std::span(pattern).first(std::min(std::ssize(pattern), count - first)), DType::BFloat16,
           &values[first]);
  }
  return values;
}

template <class T>
Buffer upload(const std::vector<T>& values) {
  Buffer buffer = allocate(0, values.size() * sizeof(T));
  copy(0, buffer.get(), values.data(), values.size() * sizeof(T));
  return buffer;
}

std::vector<int> random_ids(int64_t tokens, int top_k, const LayerLayout& layout) {
  const int shared = layout.shared_experts();
  std::mt19937 random(2);
  std::vector<int> all(layout.experts() - shared);
  std::iota(all.begin(), all.end(), 0);
  std::vector<int> ids;
  for (int64_t token = 0; token < tokens; ++token) {
    std::ranges::sample(all, std::back_inserter(ids), top_k - shared, random);
    for (int i = shared; i > 0; --i) ids.push_back(layout.experts() - i);
  }
  return ids;
}

// Moves each matrix's whole rows of tiles along, so that a plan that reads another copy shows. In
// block FP8 a step is four of them, which keeps its blocks whole.
void roll_rows(const BlockLayout& layout, const std::byte* source, std::byte* target, int steps) {
  for (const MatrixLayout& matrix : layout.matrices) {
    const int64_t rows = matrix.rows / matrix.outputs_per_tile();
    const int distance = matrix.scheme.group_rows > 1 ? 4 * steps : steps;
    if (rows == 0 || distance % rows == 0) continue;
    const int64_t start = matrix.offset;
    const int64_t middle = matrix.tile_offset(distance % rows, 0);
    const int64_t end = matrix.tile_offset(rows, 0);
    copy(0, target + start, source + middle, end - middle);
    copy(0, target + start + (end - middle), source + start, middle - start);
  }
}

// The median time of a call in microseconds, in a graph of calls that differ in their routing or,
// if dense, in their weights.
double time_calls(Call call, const Schedule& plan, int calls) {
  auto* stream = static_cast<cudaStream_t>(call.stream);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "capturing");
  for (int i = 0; i < calls; ++i) {
    plan.launch(call);
    if (call.layout.is_dense()) {
      call.blocks.base += call.layout.bytes();
    } else {
      call.batch.ids = at_byte(call.batch.ids, 4 * call.batch.choices());
    }
  }
  check(cudaStreamEndCapture(stream, &graph), "capturing");
  check(cudaGraphInstantiate(&executable, graph), "capturing");

  const auto start = std::chrono::steady_clock::now();
  std::array<cudaEvent_t, 4> events{};
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event), "timing");
  for (cudaEvent_t event : events) {
    check(cudaGraphLaunch(executable, stream), "replaying");
    check(cudaEventRecord(event, stream), "timing");
  }
  check(cudaStreamSynchronize(stream), "replaying");
  // A rest keeps the card below its power limit, where the clock would drift from plan to plan.
  std::this_thread::sleep_for(std::chrono::steady_clock::now() - start);
  std::array<float, events.size() - 1> times{};
  for (std::size_t i = 0; i < times.size(); ++i) {
    check(cudaEventElapsedTime(&times[i], events[i], events[i + 1]), "timing");
  }
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
  std::ranges::sort(times);
  return 1e3 * times[times.size() / 2] / calls;
}

// Those whose tiles are near an expert's share of the rows.
Schedules others_worth_timing(const Problem& problem) {
  Schedules plans = family_for(0).other_schedules(problem);
  const int64_t rows = std::clamp<int64_t>(
      problem.tokens * problem.top_k / problem.layout.experts(), 8, plans.back()->tile_tokens());
  // Dense layers have few items, so that every size of tile fills the SMs differently.
  const int64_t least = problem.layout.is_dense() ? rows / 4 : 5 * rows / 6;
  std::erase_if(plans, [&](const auto& plan) {
    if (!plan->has_sort()) return problem.tokens > 8;
    return plan->tile_tokens() < least || plan->tile_tokens() > 2 * rows;
  });
  return plans;
}

void sweep(const LayerLayout& layout, const std::byte* blocks, int64_t tokens, int top_k,
           bool times_others) {
  const int calls = tokens <= 16 || (layout.is_dense() && tokens <= 1024) ? kDenseCopies : 2;
  const Buffer x = upload(normal_bf16(tokens * layout.inputs(), 1));
  std::vector<std::byte> result(2 * tokens * layout.outputs());
  const Buffer y = upload(result);
  const Buffer ids = upload(random_ids(calls * tokens, top_k, layout));
  const Buffer weights = upload(std::vector<float>(tokens * top_k, 0.125F));
  const Buffer workspace = allocate(
      0, Workspace(layout, tokens * top_k, DType::BFloat16, family_for(0).operand_of).bytes);
  const Batch batch{.tokens = tokens,
                    .top_k = top_k,
                    .x = x.get(),
                    .y = y.get(),
                    .ids = layout.is_dense() ? nullptr : ids.get(),
                    .weights = layout.is_dense() ? nullptr : weights.get()};
  const Buffer addresses = layout.is_dense() ? nullptr : upload(layout.addresses());
  const AddressTable table{blocks, at_byte<ExpertAddress>(addresses.get(), 0), layout.experts()};
  Call call{layout, table, batch, workspace.get(), 0, cudaStreamPerThread};

  const Problem problem{layout, tokens, top_k, describe_gpu(0)};
  Schedules plans = times_others ? others_worth_timing(problem) : Schedules();
  plans.push_back(family_for(0).schedule(problem));
  std::optional<std::uint32_t> first_checksum;
  for (const auto& plan : plans) {
    std::printf("%5ld %c %-28s", tokens, &plan == &plans.back() ? '*' : ' ',
                plan->describe().c_str());
    check(cudaMemsetAsync(y.get(), 0xFF, result.size(), cudaStreamPerThread), "clearing");
    double before = 0;
    const int kernels = layout.is_dense() ? 2 : 5;
    for (int stage = 1; stage <= kernels; ++stage) {
      // Some layers have more stages, which then count as the last.
      call.stage_limit = stage < kernels ? stage : INT_MAX;
      const double time = time_calls(call, *plan, calls);
      std::printf(" %7.1f", time - before);
      before = time;
    }
    copy(0, result.data(), y.get(), std::ssize(result));
    const std::uint32_t checksum = crc32c(result);
    if (!first_checksum) first_checksum = checksum;
    std::printf(" = %.1f us%s\n", before, checksum == first_checksum ? "" : ", BUT OTHER BITS");
    std::fflush(stdout);
  }
}

Recipe recipe_named(const std::string& name) {
  if (name != "awq") return Recipe::named(name);
  Recipe recipe = Recipe::named("w4a16-asym-g32");
  recipe.scheme.scale_type = DType::Float16;
  recipe.scheme.narrow_scales = true;
  return recipe;
}

void give_own_input(MatrixSource& matrix, const std::string& variant) {
  if (variant == "+static") {
    matrix.scheme.scaling = ActivationScaling::Static;
    matrix.input_scale = 0.02;
  } else if (variant == "+order") {
    matrix.scheme.reordered = true;
    for (int k = 0; k < matrix.columns; ++k)
      matrix.group_of_input.push_back(k / matrix.scheme.group_size);
    std::ranges::shuffle(matrix.group_of_input, std::mt19937(3));
  }
}

void tune(const std::vector<std::string>& args) {
  if (args.size() < 6) fail("usage: moeq_tune SCHEME HIDDEN INTERMEDIATE EXPERTS TOP_K TOKENS...");
  const int64_t hidden = std::stol(args[1]);
  const int64_t intermediate = std::stol(args[2]);
  const auto values = normal_bf16(hidden * intermediate, 0.02F);
  const auto read = [&](int64_t first, std::span<std::byte> target) {
    std::copy_n(at_byte(values.data(), first), target.size(), target.begin());
  };
  const auto matrix = [&](int64_t rows, int64_t columns) {
    return float_matrix("weights", rows, columns, {DType::BFloat16, read});
  };
  const std::size_t plus = std::min(args[0].find('+'), args[0].size());
  const std::string variant = args[0].substr(plus);
  Recipe recipe = recipe_named(args[0].substr(0, plus));
  if (variant == "+hadamard512") recipe.hadamard_block = 512;
  const bool is_dense = args[3] == "dense";
  BlockSource source = {recipe.apply(matrix(intermediate, hidden), false)};
  if (!is_dense) {
    source.push_back(source.front());
    source.push_back(recipe.apply(matrix(hidden, intermediate), true));
  }
  for (MatrixSource& each : source) give_own_input(each, variant);
  const int copies = is_dense ? kDenseCopies : std::stoi(args[3]);
  const BlockLayout usual = layout_of(source, variant == "+gpt-oss" ? kGptOss : ExpertFunction());
  std::vector<BlockLayout> layouts(is_dense ? 1 : copies, usual);
  BlockSource wide = {matrix(intermediate, hidden), matrix(intermediate, hidden),
                      matrix(hidden, intermediate)};
  int wide_count = variant == "+bf16" || variant == "+shared" ? 1 : 0;
  if (variant.starts_with("+wide")) {
    const Recipe of_wide = Recipe::named(recipe.rotates_all ? "w8a8-rot" : "w8a8");
    for (const Projection each : kProjections)
      wide[each] = of_wide.apply(wide[each], each == kDown);
    wide_count = copies / std::max(std::stoi(variant.substr(5)), 2);
  }
  std::fill(layouts.end() - wide_count, layouts.end(), layout_of(wide));
  const LayerLayout layout = LayerLayout(layouts).with_shared(variant == "+shared" ? 1 : 0);
  const int64_t bytes = usual.bytes;
  const Buffer block = host_buffer(layout.largest_block_bytes());
  pack_block(source, usual, block.get(), std::vector<float>(usual.biases(), 0.1F));
  const Buffer blocks = allocate(0, is_dense ? copies * bytes : layout.bytes());
  for (int i = 0; i < copies; ++i) {
    std::byte* target = blocks.get() + (i * bytes);
    copy(0, target, i == 0 ? block.get() : blocks.get(), bytes);
    if (i > 0) roll_rows(layout.block(0), blocks.get(), target, i);
  }
  if (layout.is_mixed()) pack_block(wide, layouts.back(), block.get());
  for (int i = copies - wide_count; i < copies; ++i)
    copy(0, blocks.get() + layout.offset(i), block.get(), layouts.back().bytes);

  std::printf("%s %s %s %s %s: %s\n", args[0].c_str(), args[1].c_str(), args[2].c_str(),
              args[3].c_str(), args[4].c_str(),
              is_dense ? "quantize, multiply" : "sort, gate and up, rotate, down, combine");
  for (const std::string& tokens : std::span(args).subspan(5)) {
    sweep(layout, blocks.get(), std::stol(tokens), std::stoi(args[4]), !tokens.ends_with(':'));
  }
}

}  // namespace
}  // namespace moeq::cuda

int main(int argc, char** argv) {
  try {
    moeq::cuda::tune({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
