#include "cpu/kernels.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "core/error.hpp"
#include "layout/tile.hpp"

namespace moeq::cpu {
namespace {

constexpr std::array kFastestFirst = {Kernels::Amx, Kernels::Avx512, Kernels::Avx2,
                                      Kernels::Portable};

#ifdef __x86_64__
// Linux saves the tile registers only for a process that has asked, and refuses if there are none.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  static const bool is_granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return is_granted;
}
#endif

}  // namespace

std::string_view name_of(Kernels kernels) {
  constexpr std::array kNames = {"reference", "portable", "avx2", "avx512", "amx"};
  return kNames.at(static_cast<std::size_t>(kernels));
}

bool can_run(Kernels kernels) {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (kernels == Kernels::Avx2) return has_avx2;
  if (kernels == Kernels::Amx) return can_run(Kernels::Avx512) && may_use_amx();
  if (kernels == Kernels::Avx512) {
    return has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
  }
#endif
  return kernels == Kernels::Reference || kernels == Kernels::Portable;
}

Kernels kernels_named(std::string_view name) {
  std::string runnable;
  for (const Kernels kernels : kFastestFirst) {
    if (!can_run(kernels)) continue;
    if (lower_case(std::string(name)) == name_of(kernels)) return kernels;
    runnable += concat(runnable.empty() ? "" : " or ", name_of(kernels));
  }
  fail("found '", name, "', expected kernels that this processor runs: ", runnable);
}

Kernels best_kernels() {
  static const Kernels best = [] {
    const std::string name = environment_variable("MOEQ_CPU_KERNELS");
    if (name.empty()) return *std::ranges::find_if(kFastestFirst, can_run);
    return in_context("MOEQ_CPU_KERNELS", [&] { return kernels_named(name); });
  }();
  return best;
}

bool multiplies_integers(const Scheme& scheme, Kernels kernels) {
  if (kernels == Kernels::Reference || kernels == Kernels::Portable) return false;
  if (scheme.group_size % kTileColumns != 0) {
    return scheme.weight_bits() == 4 && scheme.activations != ActivationType::Fp8;
  }
  return scheme.weights == WeightType::Int4 ||
         (scheme.weights == WeightType::Int8 && !scheme.zero_points);
}

}  // namespace moeq::cpu
