#include "core/buffer.hpp"

#include <sys/mman.h>

#include <new>

namespace moeq {

Buffer host_buffer(int64_t bytes) {
  constexpr std::align_val_t kAlignment{512};
  auto* memory = static_cast<std::byte*>(::operator new(bytes, kAlignment));
  prefer_huge_pages(memory, bytes);
  return {memory, [](std::byte* memory) { ::operator delete(memory, kAlignment); }};
}

void prefer_huge_pages(void* memory, int64_t bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  auto space = static_cast<std::size_t>(bytes);
  if (space < 2 * kHugePage) return;
  std::align(kHugePage, kHugePage, memory, space);
  // It is only advice, so a system without huge pages may refuse it.
  madvise(memory, space / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace moeq
