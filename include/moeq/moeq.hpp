// moeq: quantized Mixture-of-Experts layers for NVIDIA GPUs and CPUs. Failures throw moeq::Error.
// It needs C++17.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "moeq/types.hpp"

#define MOEQ_EXPORT __attribute__((visibility("default")))

namespace moeq {

class LoadedLayer;
class Model;

struct WriteOptions {
  std::string format = "moeq";  // Or compressed-tensors, fastdeploy, fastdeploy-unpermuted.
  // (bytes done, bytes in all). If it throws, the work stops; the same call then goes on from
  // there.
  std::function<void(std::int64_t, std::int64_t)> progress{};
  std::optional<std::int64_t> shard_bytes{};  // Of the tensors in one file. By default 4 GiB.
};

// Both write a new folder, which appears only when it is complete, and return warnings. Converting
// changes no number.
MOEQ_EXPORT std::vector<std::string> quantize_checkpoint(const std::filesystem::path& source,
                                                         const std::filesystem::path& target,
                                                         const Quantization& quantization = {},
                                                         const WriteOptions& options = {});
MOEQ_EXPORT std::vector<std::string> convert_checkpoint(const std::filesystem::path& source,
                                                        const std::filesystem::path& target,
                                                        const WriteOptions& options = {});

// A layer that is checked and laid out, but not read yet. It keeps its checkpoint open.
class StoredLayer {
 public:
  // One for each kind of expert, as `moeq inspect` names that of down.
  [[nodiscard]] MOEQ_EXPORT std::vector<std::string> schemes() const;
  // Of its blocks, once they are loaded. Zero for a shard without hidden units.
  [[nodiscard]] MOEQ_EXPORT std::int64_t bytes() const;

  struct State;

 private:
  friend class Checkpoint;
  friend class Experts;
  friend class Linear;
  explicit StoredLayer(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

// A float tensor on the host, which owns its bytes.
struct Tensor {
  DType dtype = DType::Float32;
  std::vector<std::int64_t> shape;
  std::vector<std::byte> bytes;
};

// A folder in any format that moeq reads. Copies share it, and any number of threads may use it.
class Checkpoint {
 public:
  // With a quantization, the layers of a float checkpoint are quantized while they load.
  MOEQ_EXPORT explicit Checkpoint(const std::filesystem::path& folder,
                                  const std::optional<Quantization>& quantization = std::nullopt);

  [[nodiscard]] MOEQ_EXPORT std::string config() const;  // As JSON.
  [[nodiscard]] MOEQ_EXPORT int num_experts() const;

  // These three lists hold all that the model needs. The last two check every tensor's header.
  [[nodiscard]] MOEQ_EXPORT std::vector<int> expert_layers() const;
  [[nodiscard]] MOEQ_EXPORT std::vector<std::string> quantized_linears() const;
  [[nodiscard]] MOEQ_EXPORT std::vector<std::string> float_tensors() const;

  // A shard has some hidden units of every expert, and the ranks' outputs sum to the layer's. With
  // a subset it has those experts alone, and ids are places in that list. One may come several
  // times.
  [[nodiscard]] MOEQ_EXPORT StoredLayer
  experts(int layer, Shard shard = {},
          const std::optional<std::vector<int>>& subset = std::nullopt) const;

  // Several modules become one, whose outputs stand side by side. A shard has an equal part of
  // each.
  [[nodiscard]] MOEQ_EXPORT StoredLayer linear(const std::vector<std::string>& modules,
                                               Shard shard = {}, Split split = Split::Rows) const;

  [[nodiscard]] MOEQ_EXPORT Tensor read_tensor(const std::string& name) const;

 private:
  std::shared_ptr<const Model> model_;
};

struct LoadOptions {
  Device device = Device::cpu();
  // Quantizes floats while they load. For a StoredLayer, give it to the Checkpoint instead.
  std::optional<Quantization> quantization{};
  Backend backend = Backend::Auto;
  // Where the blocks go, on that device and aligned to 16 bytes. It must outlive the layer. By
  // default moeq allocates it.
  void* memory = nullptr;
  std::int64_t memory_bytes = 0;
};

// Where a call on a GPU runs. The CPU needs none of it.
struct GpuContext {
  void* stream = nullptr;  // A cudaStream_t.
  // Device memory, aligned to 16 bytes, with any contents. Calls on one stream may share it.
  void* workspace = nullptr;
  std::int64_t workspace_bytes = 0;
};

// The routed experts of one layer. Copies share the weights, and any number of threads may call it.
class Experts {
 public:
  MOEQ_EXPORT static Experts load(const StoredLayer& layer, const LoadOptions& options = {});
  MOEQ_EXPORT static Experts load(const std::filesystem::path& checkpoint, int layer,
                                  const LoadOptions& options = {});

  // gate_up is [E, 2I, H] with the gate rows first, and down is [E, H, I]. The quantization
  // defaults to w4afp8.
  MOEQ_EXPORT static Experts quantize(const TensorView& gate_up, const TensorView& down,
                                      const LoadOptions& options = {});

  [[nodiscard]] MOEQ_EXPORT int num_experts() const;
  [[nodiscard]] MOEQ_EXPORT std::int64_t hidden_size() const;

  // For an x of this dtype. Zero on the CPU.
  [[nodiscard]] MOEQ_EXPORT std::int64_t workspace_bytes(std::int64_t tokens, int top_k,
                                                         DType dtype) const;

  // y[t] is the sum over j of topk_weights[t, j] times expert topk_ids[t, j] of x[t]. Ids that name
  // no expert are skipped. x and y are [T, H] in bf16, fp16 or fp32, and may be the same. On a GPU
  // the call is queued on the stream, and can be captured in a CUDA graph.
  MOEQ_EXPORT void run(const TensorView& x, const TensorView& topk_ids,
                       const TensorView& topk_weights, const TensorView& y,
                       const GpuContext& context = {}) const;

  // The uint8 bytes of one expert. They are the same on every device, and may be sent to the place
  // of any expert with the same schemes and sizes.
  [[nodiscard]] MOEQ_EXPORT TensorView block(int place) const;

  // Overwrites the expert in this place with one of `source`, which has the same schemes and sizes
  // and lies on any device. A captured graph stays valid. If either is on a GPU, the copy is queued
  // on the stream.
  MOEQ_EXPORT void update(int place, const Experts& source, int expert, void* stream = nullptr);

 private:
  explicit Experts(std::shared_ptr<const LoadedLayer> layer);

  std::shared_ptr<const LoadedLayer> layer_;
};

// A dense layer. Its bias, if it has one, is among the float tensors and is the caller's to add.
class Linear {
 public:
  MOEQ_EXPORT static Linear load(const StoredLayer& layer, const LoadOptions& options = {});

  [[nodiscard]] MOEQ_EXPORT std::int64_t in_features() const;
  [[nodiscard]] MOEQ_EXPORT std::int64_t out_features() const;
  [[nodiscard]] MOEQ_EXPORT std::int64_t workspace_bytes(std::int64_t tokens, DType dtype) const;

  // x is [T, in_features] and y is [T, out_features], of one dtype. They must not overlap.
  MOEQ_EXPORT void run(const TensorView& x, const TensorView& y,
                       const GpuContext& context = {}) const;

 private:
  explicit Linear(std::shared_ptr<const LoadedLayer> layer);

  std::shared_ptr<const LoadedLayer> layer_;
};

// Turns a layer's ids into places in a subset. expert_map is int32 [E], with -1 for the experts of
// other ranks, and local_ids is int32 [T, k]. On a GPU it is queued on the stream.
MOEQ_EXPORT void map_ids(const TensorView& expert_map, const TensorView& topk_ids,
                         const TensorView& local_ids, void* stream = nullptr);

// From each layer's loads to the expert of every slot, rank by rank. Given the current placements,
// it moves few experts.
MOEQ_EXPORT std::vector<std::vector<int>> plan_placement(
    const std::vector<std::vector<double>>& loads, const Cluster& cluster,
    const std::vector<std::vector<int>>& current = {});

}  // namespace moeq

#undef MOEQ_EXPORT
