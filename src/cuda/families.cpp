#include "cuda/families.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "cuda/sm80/family.hpp"
#include "cuda/sm90/family.hpp"

namespace moeq::cuda {

const std::vector<KernelFamily>& kernel_families() {
  static const std::vector<KernelFamily> table = {
#ifndef MOEQ_WITHOUT_SM90
      sm90::family(),
#endif
      sm80::family()};
  return table;
}

const KernelFamily& family_for(const Gpu& gpu, int device, std::string_view name) {
  const std::vector<KernelFamily>& all = kernel_families();
  const auto found = std::ranges::find_if(all, [&](const KernelFamily& family) {
    return name.empty() ? family.supports(gpu) : name == family.name;
  });
  if (found != all.end() && found->supports(gpu)) return *found;
  const std::string start =
      concat("cuda:", device, ": found compute capability ", gpu.major, ".", gpu.minor);
  if (name.empty())
    fail(start, ", expected ", all.back().needs, "; the CPU runs every checkpoint too");
  if (found != all.end()) fail(start, ", expected ", found->needs, " for MOEQ_GPU_KERNELS=", name);
  std::string names;
  for (const KernelFamily& family : all) names += concat(names.empty() ? "" : " or ", family.name);
  fail("MOEQ_GPU_KERNELS: found '", name, "', expected ", names);
}

const KernelFamily& family_for(int device) {
  static const std::string name = lower_case(environment_variable("MOEQ_GPU_KERNELS"));
  return family_for(describe_gpu(device), device, name);
}

}  // namespace moeq::cuda
