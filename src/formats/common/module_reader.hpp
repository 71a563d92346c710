#pragma once

#include "formats/common/reader.hpp"
#include "formats/common/stored_matrix.hpp"

namespace moeq {

// Finds the modules of a checkpoint that keeps transformers' names, under any of the namings that
// experts have. A format only has to open one module.
class ModuleReader : public Reader {
 public:
  explicit ModuleReader(const Folder& folder) : folder_(folder) {}

  [[nodiscard]] StoredBlock expert(int layer, int expert) const override;
  [[nodiscard]] StoredBlock linear(const std::string& module) const final;

 protected:
  [[nodiscard]] virtual StoredMatrix open(const Module& module) const = 0;
  [[nodiscard]] const TensorStore& store() const { return folder_.store; }
  [[nodiscard]] const Folder& folder() const { return folder_; }
  void refuse_other_tensors(const std::string& module, const StoredBlock& block) const;

 private:
  [[nodiscard]] std::array<Module, 3> find_expert(int layer, int expert) const;
  void open_biases(const std::array<Module, 3>& modules, bool is_interleaved,
                   StoredBlock& block) const;

  const Folder& folder_;
};

}  // namespace moeq
