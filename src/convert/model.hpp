// A checkpoint of any format, as blocks.
#pragma once

#include <optional>
#include <set>

#include "convert/quantizer.hpp"
#include "formats/common/export.hpp"

namespace moeq {

// In the place of a format's reader, for blocks that are not in the folder.
using OpenReader = std::function<std::unique_ptr<Reader>(const Folder&)>;

// With a quantizer, the blocks come out quantized. Loading and writing both
// go through here, which is why they give the same bytes.
class Model final : public ModelBlocks {
 public:
  // With `calibration` it has the schemes that calibrating gives, but not the numbers.
  explicit Model(const Path& path, const std::optional<Quantization>& request = std::nullopt,
                 std::optional<Calibration> calibration = std::nullopt,
                 const OpenReader& own_reader = {});

  struct CalibratedExpert {
    int layer;
    int expert;
    BlockSource matrices;
  };

  // Until the next call, that is the only expert which can be opened.
  void set_calibrated(CalibratedExpert expert) { calibrated_ = std::move(expert); }

  // What is quantized while it is read: on request, or because the checkpoint's settings say so.
  [[nodiscard]] std::optional<Quantizer>& quantizer() { return quantizer_; }

  [[nodiscard]] const Folder& folder() const override { return *folder_; }
  [[nodiscard]] const Reader& reader() const { return *reader_; }

  [[nodiscard]] StoredBlock expert(int layer, int expert) const override;
  [[nodiscard]] StoredBlock linear(const std::string& module) const override;
  [[nodiscard]] bool has_only_new_codes() const override;

  // Checks every tensor's header, and refuses a model that lacks one or has one that moeq would not
  // apply. Unlike the above, it needs every shard.
  [[nodiscard]] Inventory inventory() const;

  [[nodiscard]] std::vector<std::string> unmatched_patterns() const;

  // A warning, if experts of this layer are quantized although they were so already.
  [[nodiscard]] std::optional<std::string> second_rounding(int layer) const;

  // Null if the projection is ignored.
  [[nodiscard]] const Recipe* recipe_for(int layer, int expert, Projection projection) const;

 private:
  // Null also if the stored matrix is kept.
  [[nodiscard]] const Recipe* recipe_to_apply(const MatrixSource& stored, int layer, int expert,
                                              Projection projection) const;
  [[nodiscard]] std::vector<std::string> names_of(int layer, int expert,
                                                  Projection projection) const;
  [[nodiscard]] std::set<std::string> names_of_experts() const;
  [[nodiscard]] std::set<std::string> module_names() const;
  void require_useful_patterns() const;

  std::unique_ptr<const Folder> folder_;
  std::unique_ptr<Reader> reader_;
  std::optional<Quantizer> quantizer_;
  std::optional<Calibration> calibration_;
  bool quantizes_experts_ = false;
  std::optional<CalibratedExpert> calibrated_;
};

}  // namespace moeq
