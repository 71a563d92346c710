#include "parallel/digest.hpp"

#include <atomic>

#include "core/parallel.hpp"
#include "cuda/common/digest.hpp"
#include "cuda/families.hpp"
#include "routing/arguments.hpp"

namespace moeq {

void add_digest(const TensorView& bytes, std::uint32_t seed, const TensorView& total,
                void* stream) {
  require("total", total, total.device, {DType::Int64}, {1});
  require("bytes", bytes, total.device, {DType::UInt8}, {kAnySize});
  const exchange::Digest digest{static_cast<const std::byte*>(bytes.data), bytes.shape[0], seed};
  auto* target = static_cast<std::uint64_t*>(total.data);
  if (total.device.is_cuda()) {
    cuda::family_for(total.device.cuda_index);
    cuda::add_digest(digest, target, total.device.cuda_index, stream);
    return;
  }
  constexpr int64_t kWordsPerTask = 32768;
  parallel_for_ranges(digest.words(), kWordsPerTask, [&](int64_t first, int64_t end) {
    std::uint64_t sum = 0;
    for (int64_t index = first; index < end; ++index) sum += digest.term(index);
    std::atomic_ref(*target).fetch_add(sum, std::memory_order_relaxed);
  });
}

void assert_equal_digests(const TensorView& digests, void* stream) {
  require("digests", digests, digests.device, {DType::Int64}, {kAnySize});
  cuda::family_for(digests.device.cuda_index);
  cuda::assert_equal_digests(static_cast<const int64_t*>(digests.data),
                             static_cast<int>(digests.shape[0]), digests.device.cuda_index, stream);
}

}  // namespace moeq
