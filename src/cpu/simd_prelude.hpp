// Everything that the kernels include. It must come before the compiler's target is switched, or
// the linker might give the whole library an inline function that was built for AVX-512.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/float_formats.hpp"
#include "core/tensor.hpp"
#include "cpu/strip.hpp"
