#include "core/buffer.hpp"

#include <sys/mman.h>

#include <atomic>
#include <new>

#include "core/numa.hpp"
#include "core/parallel.hpp"

namespace moeq {
namespace {

// Of the whole huge pages in the memory. It is only advice, so a system may refuse it.
void advise(void* memory, int64_t bytes, int advice) {
  constexpr std::size_t kHugePage = 2 << 20;
  auto space = static_cast<std::size_t>(bytes);
  if (space < 2 * kHugePage) return;
  std::align(kHugePage, kHugePage, memory, space);
  madvise(memory, space / kHugePage * kHugePage, advice);
}

}  // namespace

Buffer host_buffer(int64_t bytes) {
  constexpr std::align_val_t kAlignment{512};
  auto* memory = static_cast<std::byte*>(::operator new(bytes, kAlignment));
  prefer_huge_pages(memory, bytes);
  return {memory, [](std::byte* memory) { ::operator delete(memory, kAlignment); }};
}

Buffer scratch_buffer(int64_t bytes) {
  // The allocator itself keeps smaller ones.
  constexpr int64_t kLeastToKeep = 16 << 20;
  if (bytes < kLeastToKeep) return host_buffer(bytes);

  struct Spare {
    Buffer memory;
    int64_t bytes;
  };
  static std::atomic<Spare*> kept = nullptr;
  std::unique_ptr<Spare> spare(kept.exchange(nullptr));
  if (!spare || spare->bytes < bytes) {
    spare.reset();
    spare = std::make_unique<Spare>(Spare{host_buffer(bytes), bytes});
  }
  std::byte* memory = spare->memory.get();
  return {memory, [used = spare.release()](std::byte* memory) {
            advise(memory, used->bytes, MADV_FREE);
            const std::unique_ptr<Spare> other(kept.exchange(used));
          }};
}

Buffer zeroed_pages(int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  Buffer pages(static_cast<std::byte*>(memory),
               [bytes](std::byte* first) { munmap(first, bytes); });
  // A fork would copy pinned pages at once.
  madvise(memory, bytes, MADV_DONTFORK);
  prefer_huge_pages(memory, bytes);
  spread_over_nodes(memory, bytes);
  // The driver would fault them in on one thread.
  parallel_for_ranges(bytes, 32 << 20, [&](int64_t first, int64_t end) {
    for (int64_t byte = first; byte < end; byte += 4096) pages.get()[byte] = std::byte{0};
  });
  return pages;
}

void prefer_huge_pages(void* memory, int64_t bytes) { advise(memory, bytes, MADV_HUGEPAGE); }

}  // namespace moeq
