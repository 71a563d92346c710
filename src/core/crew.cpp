#include "core/crew.hpp"

#include <chrono>
#include <thread>

// GCC's omp.h is not one that the linter can read.
extern "C" int omp_get_num_threads();
extern "C" int omp_get_thread_num();

namespace moeq {
namespace {

thread_local Crew* led_crew = nullptr;

// Mostly it leaves the core's units to its other thread, and now and then the core to any thread.
void spin(unsigned round) {
  if (round % 256 == 255) std::this_thread::yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

}  // namespace

// The threads are OpenMP's, so that its settings for their places apply.
void Crew::lead(int threads, const std::function<void()>& work) {
  Crew crew;
#pragma omp parallel num_threads(threads) default(shared)
  if (omp_get_thread_num() == 0) {
    crew.size_ = omp_get_num_threads();
    led_crew = &crew;
    work();
    led_crew = nullptr;
    crew.is_dismissed_ = true;
    crew.wake();
  } else {
    crew.serve();
  }
}

Crew* Crew::of_this_thread() { return led_crew; }

void Crew::for_each(int64_t count, const std::function<void(int64_t)>& body) {
  led_crew = nullptr;
  count_ = count;
  body_ = &body;
  unfinished_ = count;
  unclaimed_ = count;
  wake();
  work_off();
  for (unsigned round = 0; unfinished_ > 0; ++round) spin(round);
  led_crew = this;
}

// A claim that comes after a loop's end either finds nothing, or is one of the next loop's.
void Crew::work_off() {
  for (int64_t left = unclaimed_--; left > 0; left = unclaimed_--) {
    (*body_)(count_ - left);
    --unfinished_;
  }
}

void Crew::serve() {
  // Longer than the pause between two tokens.
  constexpr std::chrono::milliseconds kPatience(10);
  using Clock = std::chrono::steady_clock;
  for (unsigned seen = loops_; !is_dismissed_; seen = loops_) {
    work_off();
    const auto end = Clock::now() + kPatience;
    for (unsigned round = 0; loops_ == seen && Clock::now() < end; ++round) spin(round);
    loops_.wait(seen);
  }
}

void Crew::wake() {
  ++loops_;
  loops_.notify_all();
}

}  // namespace moeq
