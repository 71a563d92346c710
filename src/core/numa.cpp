#include "core/numa.hpp"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <memory>

namespace moeq {

Nodes nodes_of_threads() {
  Nodes nodes;
#pragma omp parallel default(shared)
  {
    unsigned node = 0;
    syscall(SYS_getcpu, nullptr, &node, nullptr);
#pragma omp critical
    nodes.set(node % nodes.size());
  }
  return nodes;
}

bool interleave(void* memory, int64_t bytes, const Nodes& nodes) {
  int policy = MPOL_DEFAULT;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L) != 0 || policy != MPOL_DEFAULT)
    return false;
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  auto space = static_cast<std::size_t>(bytes);
  return std::align(page, page, memory, space) != nullptr &&
         syscall(SYS_mbind, memory, space / page * page, long{MPOL_INTERLEAVE}, &nodes,
                 nodes.size(), 0L) == 0;
}

void spread_over_nodes(void* memory, int64_t bytes) {
  // Each range with a policy is a mapping of its own, of which a process has a limited number.
  constexpr int64_t kLeastBytes = 16 << 20;
  if (bytes < kLeastBytes) return;
  if (const Nodes nodes = nodes_of_threads(); nodes.count() > 1) interleave(memory, bytes, nodes);
}

}  // namespace moeq
