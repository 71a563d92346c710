#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>

namespace moeq {

// A value that the first thread to ask for it makes. Copies share it.
template <class Value>
class Lazy {
 public:
  explicit Lazy(std::function<Value()> make) : state_(std::make_shared<State>(std::move(make))) {}

  const Value& operator*() const {
    const std::scoped_lock lock(state_->mutex);
    std::optional<Value>& value = state_->value;
    return value ? *value : value.emplace(state_->make());
  }

 private:
  struct State {
    explicit State(std::function<Value()> make) : make(std::move(make)) {}

    std::function<Value()> make;
    std::mutex mutex;
    std::optional<Value> value;
  };

  std::shared_ptr<State> state_;
};

}  // namespace moeq
