// Four lanes, which every target has, and no intrinsics.
#include "cpu/float_kernel.hpp"

namespace moeq::cpu {
namespace {

struct Portable {
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 16;
  using Ints = std::int32_t __attribute__((vector_size(16)));
  using Shorts = std::int16_t __attribute__((vector_size(16)));
  using Bytes = std::uint8_t __attribute__((vector_size(16)));
  using Floats = float __attribute__((vector_size(16)));

  static Ints gather(const std::byte* first) { return load<Ints>(first); }
  static Ints load_shorts(const std::byte* first) {
    const auto shorts = load<std::array<std::uint16_t, kLanes>>(first);
    return Ints{shorts[0], shorts[1], shorts[2], shorts[3]};
  }
  static bool has_zero(Bytes bytes) {
    const auto zeros = Ints(bytes == 0);
    return (zeros[0] | zeros[1] | zeros[2] | zeros[3]) != 0;
  }
  static Shorts even_bytes_times_16(Bytes bytes) { return Shorts(bytes) << 8 >> 4; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return (a * b) + c; }
  static std::array<Floats, 2> widen(Shorts halves) {
    return {from_fp16(Ints(__builtin_shufflevector(halves, halves, 0, 0, 1, 1, 2, 2, 3, 3))),
            from_fp16(Ints(__builtin_shufflevector(halves, halves, 4, 4, 5, 5, 6, 6, 7, 7)))};
  }
  // As fp16_to_float, but for finite numbers only.
  static Floats from_fp16(Ints words) {
    const Ints magnitude = words & 0x7FFF;
    const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24F;
    const Ints normal = (magnitude << 13) + ((127 - 15) << 23);
    const Ints value = magnitude < 0x400 ? reinterpret_cast<Ints>(subnormal) : normal;
    return reinterpret_cast<Floats>(value | ((words & 0x8000) << 16));
  }
};

}  // namespace

void multiply_floats_portable(const Strip& strip) { multiply_floats<Portable>(strip); }

}  // namespace moeq::cpu
