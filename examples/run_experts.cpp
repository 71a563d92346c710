// Quantizes a float checkpoint, loads one layer of the result, and runs two tokens through it.
//
//   run_experts SOURCE TARGET LAYER
#include <cmath>
#include <iostream>
#include <moeq/moeq.hpp>

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: run_experts SOURCE TARGET LAYER\n";
    return 2;
  }
  moeq::quantize_checkpoint(argv[1], argv[2], {"w4afp8"});
  // For a GPU, load with {moeq::Device::cuda()}, put the tensors there,
  // and give run() a stream and experts.workspace_bytes() of scratch memory.
  const auto experts = moeq::Experts::load(argv[2], std::stoi(argv[3]));

  const std::int64_t tokens = 2;
  const std::int64_t hidden = experts.hidden_size();
  std::vector<float> x(tokens * hidden);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = std::sin(static_cast<float>(i));
  std::vector<std::int32_t> ids = {0, 1, 1, experts.num_experts() - 1};
  std::vector<float> weights = {0.75F, 0.25F, 0.5F, 0.5F};
  std::vector<float> y(x.size());

  experts.run({x.data(), moeq::DType::Float32, {tokens, hidden}},
              {ids.data(), moeq::DType::Int32, {tokens, 2}},
              {weights.data(), moeq::DType::Float32, {tokens, 2}},
              {y.data(), moeq::DType::Float32, {tokens, hidden}});
  for (std::int64_t token = 0; token < tokens; ++token) {
    std::cout << "token " << token << ": " << y[token * hidden] << " " << y[(token * hidden) + 1]
              << " ...\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
