// Writing a model in some format.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "convert/expert_to_round.hpp"
#include "convert/plan.hpp"

namespace moeq {

// The caller drives it. With calibration, it takes each expert, rounds it, and asks for the next.
// If it stops before the end, what is finished stays for the next run.
class CheckpointWriter {
 public:
  // Refuses whatever is wrong with the request, and claims the target.
  explicit CheckpointWriter(const WriteRequest& request);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  ~CheckpointWriter();

  // Writes the one before. Null after the last, and without calibration.
  std::shared_ptr<ExpertToRound> next_expert();

  // Writes all the rest. Returns the warnings that the request's `warn` was not told of.
  std::vector<std::string> finish();

  // Gives up the target. The source stays open for the experts that were handed out.
  void close();

  // For the end of an error's message. It is empty if no work would stay.
  [[nodiscard]] std::string note_of_kept_work() const;

 private:
  struct Output;

  void start(const WriteRequest& request);
  void noting_kept_work(const std::function<void(Output&)>& step);

  std::unique_ptr<WritePlan> plan_;
  std::set<std::string> untold_warnings_;
  std::unique_ptr<Output> output_;
  bool is_calibrated_;
  std::size_t turns_taken_ = 0;
  std::shared_ptr<ExpertToRound> in_turn_;
};

}  // namespace moeq
