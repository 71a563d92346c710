#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "core/buffer.hpp"
#include "core/crew.hpp"
#include "core/error.hpp"
#include "core/numa.hpp"
#include "core/parallel.hpp"

namespace moeq::testing {
namespace {

TEST(Crew, EveryIndexOfEveryLoopRunsOnce) {
  Crew::lead(3, [] {
    EXPECT_EQ(thread_count(), 3);
    for (int loop = 0; loop < 2000; ++loop) {
      std::vector<int> runs(loop % 9);
      parallel_for(std::ssize(runs), [&](int64_t i) {
        parallel_for(2, [&](int64_t j) {
          if (j == 1) ++runs[i];
        });
      });
      ASSERT_EQ(runs, std::vector(runs.size(), 1));
    }
  });
  EXPECT_EQ(Crew::of_this_thread(), nullptr);
}

TEST(Crew, ItsThreadsWakeAfterAPauseAndPassAnErrorOn) {
  Crew::lead(3, [] {
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    std::atomic<int> arrived = 0;
    const auto meet_and_fail = [&](int64_t index) {
      for (++arrived; arrived < 3;) std::this_thread::yield();
      if (index == 2) fail("the last");
    };
    EXPECT_THROW(parallel_for(3, meet_and_fail), Error);
  });
}

TEST(Numa, OnlyTheWholePagesOfARangeAreInterleaved) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const Buffer memory = zeroed_pages(4 * page);
  if (!interleave(memory.get() + 1, 3 * page, nodes_of_threads()))
    GTEST_SKIP() << "this process has a memory policy, or may not set one";
  for (int index = 0; index < 4; ++index) {
    int policy = -1;
    syscall(SYS_get_mempolicy, &policy, nullptr, 0L, memory.get() + (index * page),
            long{MPOL_F_ADDR});
    EXPECT_EQ(policy, index == 1 || index == 2 ? MPOL_INTERLEAVE : MPOL_DEFAULT) << index;
  }
}

}  // namespace
}  // namespace moeq::testing
