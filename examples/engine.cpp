// Loads one tensor-parallel rank's part of a checkpoint into a pool, as a serving engine would.
//
//   engine CHECKPOINT RANK RANKS
#include <cmath>
#include <iostream>
#include <moeq/moeq.hpp>

namespace {

// Two experts of one token. The first output, summed over the ranks, is the whole layer's.
float first_output(const moeq::Experts& experts) {
  const std::int64_t hidden = experts.hidden_size();
  std::vector<float> x(hidden);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = std::sin(static_cast<float>(i));
  std::vector<std::int32_t> ids = {0, 1};
  std::vector<float> weights = {0.75F, 0.25F};
  const moeq::TensorView in_and_out{x.data(), moeq::DType::Float32, {1, hidden}};
  experts.run(in_and_out, {ids.data(), moeq::DType::Int32, {1, 2}},
              {weights.data(), moeq::DType::Float32, {1, 2}}, in_and_out);
  return x[0];
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: engine CHECKPOINT RANK RANKS\n";
    return 2;
  }
  const moeq::Checkpoint checkpoint(argv[1]);
  const moeq::Shard shard{std::stoi(argv[2]), std::stoi(argv[3])};

  // Sizes are known before anything is read. Each is a multiple of 16, which keeps the next
  // aligned.
  std::int64_t bytes = 0;
  for (const int layer : checkpoint.expert_layers())
    bytes += checkpoint.experts(layer, shard).bytes();
  std::vector<std::byte> pool(bytes);

  std::byte* next = pool.data();
  for (const int layer : checkpoint.expert_layers()) {
    const moeq::StoredLayer stored = checkpoint.experts(layer, shard);
    moeq::LoadOptions options;
    options.memory = next;
    options.memory_bytes = stored.bytes();
    next += stored.bytes();
    const float output = first_output(moeq::Experts::load(stored, options));
    std::cout << "layer " << layer << ": " << output << " from " << stored.bytes() << " bytes of "
              << stored.schemes().front() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
