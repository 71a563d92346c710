// Which kernels the CPU runs, and what they compute.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/scheme.hpp"

namespace moeq::cpu {

enum class Kernels : std::uint8_t { Reference, Portable, Avx2, Avx512, Amx };

std::string_view name_of(Kernels kernels);

bool can_run(Kernels kernels);

// Refuses a name that is unknown, or of kernels that this processor cannot run.
Kernels kernels_named(std::string_view name);

// Those that the environment variable MOEQ_CPU_KERNELS names, or else the fastest.
Kernels best_kernels();

// Whether the weights' codes meet int8 codes. FP8 and 16-bit activations then become int8 terms.
bool multiplies_integers(const Scheme& scheme, Kernels kernels);

}  // namespace moeq::cpu
