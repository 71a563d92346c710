// The value types and the exception that the whole library shares.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace moeq {

// Every refusal. The message is one line: what was found, where, and what was expected.
class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class DType : std::uint8_t { BFloat16, Float16, Float32, Float8, Int8, UInt8, Int32, Int64 };

struct Device {
  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {index}; }
  [[nodiscard]] constexpr bool is_cuda() const { return cuda_index >= 0; }
  constexpr bool operator==(const Device& other) const { return cuda_index == other.cuda_index; }
  constexpr bool operator!=(const Device& other) const { return !(*this == other); }

  int cuda_index = -1;
};

// A contiguous, row-major array that the caller owns. Inputs are never written to.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::Float32;
  std::vector<std::int64_t> shape;
  Device device = Device::cpu();
};

enum class Backend : std::uint8_t {
  Auto,       // The fastest kernels of the device that holds the weights.
  Reference,  // A plain, slow evaluation of exactly what the checkpoint declares. CPU only.
};

// One rank's part of a layer, under tensor parallelism.
struct Shard {
  int rank = 0;
  int ranks = 1;
};

// Of a dense layer: its outputs, or its inputs. In the latter case the ranks' outputs are summed.
enum class Split : std::uint8_t { Rows, Columns };

// For expert parallelism. Ranks are numbered node by node, and experts group by group. A group
// stays on one node.
struct Cluster {
  int ranks = 0;
  int slots_per_rank = 0;
  int nodes = 1;
  int groups = 1;
};

// How to quantize a checkpoint. What is left empty comes from `config`, or has a default.
struct Quantization {
  // Of the routed experts: w4afp8 (the default), w8a8, w4a16, w4a16-asym, w4a8, w4a8-fine,
  // fp8-block, fp8-channel, mxfp4 or nvfp4.
  std::string scheme{};
  // Of the attention, dense and shared-expert layers. By default they stay as they are.
  std::string dense{};
  // Of the rotation before the down projection: a power of two that divides the expert size, and 1
  // for none. By default w4afp8 and w8a8 take the largest up to 128, and the others none.
  std::optional<int> hadamard_block{};
  // Modules to leave unquantized: full names, those of their parents, or "re:" and a pattern that
  // matches their start. One that matches nothing is refused.
  std::vector<std::string> ignore{};
  // "search" for the scales with the least error (the default), "minmax" to round as LLM Compressor
  // does, or "fastdeploy" (the default with a config).
  std::string rounding{};
  // FastDeploy's mix_quant settings, as JSON.
  std::string config{};
  // Inputs that share a scale in the int4 schemes: 16, 32, 64 or a multiple of 128, the default.
  std::optional<int> group_size{};
  // (pattern, scheme) for the routed experts that are to have another scheme. The patterns are like
  // those of `ignore`, and the last that matches counts.
  std::vector<std::pair<std::string, std::string>> exceptions{};
};

}  // namespace moeq
