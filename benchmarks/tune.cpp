// Times every tile plan on a layer, stage by stage. The cost model in src/cuda/plan.cpp is fitted
// to its output, and a star marks what that model chooses.
//
//   moeq_tune SCHEME HIDDEN INTERMEDIATE EXPERTS TOP_K TOKENS...
#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>
#include <span>

#include "core/error.hpp"
#include "core/tensor.hpp"
#include "cuda/device.hpp"
#include "cuda/kernels.hpp"
#include "cuda/workspace.hpp"
#include "layout/pack.hpp"
#include "quant/recipe.hpp"

namespace moeq::cuda {
namespace {

constexpr int kKernels = 5;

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

std::vector<int> random_ids(int64_t tokens, int top_k, int experts) {
  std::mt19937 random(2);
  std::vector<int> all(experts);
  std::iota(all.begin(), all.end(), 0);
  std::vector<int> ids;
  for (int64_t token = 0; token < tokens; ++token) {
    std::ranges::sample(all, std::back_inserter(ids), top_k, random);
  }
  return ids;
}

// The median time of a call in microseconds, in a graph of calls with different routings.
double time_calls(Call call, const Plan& plan, int routings) {
  auto* stream = static_cast<cudaStream_t>(call.stream);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "capturing");
  for (int i = 0; i < routings; ++i) {
    run_layer(call, plan);
    call.batch.ids = at_byte(call.batch.ids, 4 * call.batch.slots());
  }
  check(cudaStreamEndCapture(stream, &graph), "capturing");
  check(cudaGraphInstantiate(&executable, graph), "capturing");

  std::array<cudaEvent_t, 8> events{};
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event), "timing");
  for (cudaEvent_t event : events) {
    check(cudaGraphLaunch(executable, stream), "replaying");
    check(cudaEventRecord(event, stream), "timing");
  }
  check(cudaStreamSynchronize(stream), "replaying");
  std::array<float, events.size() - 1> times{};
  for (std::size_t i = 0; i < times.size(); ++i) {
    check(cudaEventElapsedTime(&times[i], events[i], events[i + 1]), "timing");
  }
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
  std::ranges::sort(times);
  return 1e3 * times[times.size() / 2] / routings;
}

void sweep(const LayerLayout& layout, const std::byte* blocks, int64_t tokens, int top_k) {
  const int routings = tokens <= 16 ? 16 : 2;
  const Buffer x = upload(normal_bf16(tokens * layout.inputs(), 1));
  const Buffer y = allocate(0, 2 * tokens * layout.outputs());
  const Buffer ids = upload(random_ids(routings * tokens, top_k, layout.experts()));
  const Buffer weights = upload(std::vector<float>(tokens * top_k, 0.125F));
  const Buffer workspace = allocate(0, Workspace(layout, tokens * top_k, DType::BFloat16).bytes);
  const Batch batch{.tokens = tokens,
                    .top_k = top_k,
                    .x = x.get(),
                    .y = y.get(),
                    .ids = ids.get(),
                    .weights = weights.get()};
  Call call{layout, blocks, batch, workspace.get(), 0, cudaStreamPerThread};

  std::vector<Plan> plans = uniform_plans(layout);
  // Tiles far from an expert's share of the rows are not worth the time.
  const int64_t rows = std::clamp<int64_t>(batch.slots() / layout.experts(), 8, 200);
  std::erase_if(plans, [&](const Plan& plan) {
    return 5 * plan.tile_tokens < 2 * rows || plan.tile_tokens > 4 * rows ||
           (plan.tile_tokens > 32 && plan.tile_tokens != kShapes[plan.shapes[0]].max_tokens);
  });
  plans.push_back(choose_plan({layout, tokens, top_k, describe_gpu(0)}));
  for (const Plan& plan : plans) {
    std::printf("%5ld %c %-22s", tokens, &plan == &plans.back() ? '*' : ' ',
                plan.describe().c_str());
    double before = 0;
    for (call.kernel_limit = 1; call.kernel_limit <= kKernels; ++call.kernel_limit) {
      const double time = time_calls(call, plan, routings);
      std::printf(" %7.1f", time - before);
      before = time;
    }
    std::printf(" = %.1f us\n", before);
    std::fflush(stdout);
  }
}

void tune(const std::vector<std::string>& args) {
  if (args.size() < 6) fail("usage: moeq_tune SCHEME HIDDEN INTERMEDIATE EXPERTS TOP_K TOKENS...");
  const int64_t hidden = std::stol(args[1]);
  const int64_t intermediate = std::stol(args[2]);
  const auto values = normal_bf16(hidden * intermediate, 0.02F);
  const auto matrix = [&](int64_t rows, int64_t columns) {
    return float_matrix("weights", DType::BFloat16, rows, columns, [&](int64_t first, auto target) {
      std::copy_n(at_byte(values.data(), first), target.size(), target.begin());
    });
  };
  const Recipe recipe = Recipe::named(args[0]);
  const BlockSource source = {recipe.apply(matrix(intermediate, hidden), false),
                              recipe.apply(matrix(intermediate, hidden), false),
                              recipe.apply(matrix(hidden, intermediate), true)};
  const LayerLayout layout(std::vector<BlockLayout>(std::stoi(args[3]), layout_of(source)));
  const Buffer block = host_buffer(layout.block(0).bytes);
  pack_block(source, layout.block(0), block.get());
  const Buffer blocks = allocate(0, layout.bytes());
  for (int e = 0; e < layout.experts(); ++e) {
    copy(0, blocks.get() + layout.offset(e), e == 0 ? block.get() : blocks.get(),
         layout.block(0).bytes);
  }

  std::printf("%s %ld x %ld: sort, gate and up, rotate, down, combine\n", args[0].c_str(), hidden,
              intermediate);
  for (const std::string& tokens : std::span(args).subspan(5)) {
    sweep(layout, blocks.get(), std::stol(tokens), std::stoi(args[4]));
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
