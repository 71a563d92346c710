// Threads that spin between short loops, for a thread that serves a waiting GPU.
//
// A second team of OpenMP's would not do. With more threads than cores in all its teams, libgomp
// puts them to sleep after every loop, and waking them takes longer than an expert does.
#pragma once

#include <atomic>
#include <functional>

#include "core/integer.hpp"

namespace moeq {

class Crew {
 public:
  // Runs `work`, whose calls of parallel_for go to so many threads, this one among them.
  static void lead(int threads, const std::function<void()>& work);

  // The one that this thread leads, unless it is in one of its loops. Otherwise null.
  static Crew* of_this_thread();

  [[nodiscard]] int size() const { return size_; }

  // The body must not throw. A thread that is late takes no part, and is not waited for.
  void for_each(int64_t count, const std::function<void(int64_t)>& body);

 private:
  void work_off();
  void serve();
  void wake();

  int size_ = 1;
  int64_t count_ = 0;
  const std::function<void(int64_t)>* body_ = nullptr;
  alignas(64) std::atomic<int64_t> unclaimed_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) std::atomic<unsigned> loops_ = 0;
  std::atomic<bool> is_dismissed_ = false;
};

}  // namespace moeq
