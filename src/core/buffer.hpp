#pragma once

#include <cstddef>
#include <memory>

#include "core/integer.hpp"

namespace moeq {

// Uninitialized memory, on the host or on a GPU.
using Buffer = std::shared_ptr<std::byte>;

Buffer host_buffer(int64_t bytes);

// For what every call needs anew. The last large one is kept, since the system would otherwise
// clear its pages each time. It may take them back whenever it is short of memory.
Buffer scratch_buffer(int64_t bytes);

// For memory that is to be pinned: whole pages, which are present and which a forked process does
// not get. Null if the system has too few.
Buffer zeroed_pages(int64_t bytes);

// For memory that has not been written yet. It then faults in sooner, and streams faster.
void prefer_huge_pages(void* memory, int64_t bytes);

}  // namespace moeq
