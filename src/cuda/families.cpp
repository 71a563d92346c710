#include "cuda/families.hpp"

#include "core/error.hpp"
#include "cuda/sm90/family.hpp"

namespace moeq::cuda {

const std::vector<KernelFamily>& kernel_families() {
  static const std::vector<KernelFamily> table = {sm90::family()};
  return table;
}

const KernelFamily& family_for(const Gpu& gpu, int device) {
  for (const KernelFamily& family : kernel_families()) {
    if (family.supports(gpu)) return family;
  }
  std::string needs;
  for (const KernelFamily& family : kernel_families()) {
    needs += concat(needs.empty() ? "" : " or ", family.needs);
  }
  fail("cuda:", device, ": found compute capability ", gpu.major, ".", gpu.minor, ", expected ",
       needs, "; the CPU runs every checkpoint too");
}

}  // namespace moeq::cuda
