// AMX's eight tile registers. GCC's intrinsics for them do not say what memory they touch.
#pragma once

#include "cpu/simd_prelude.hpp"

namespace moeq::cpu::amx {

struct alignas(64) Shapes {
  std::uint8_t palette = 1;
  std::uint8_t unused[15] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};
};

// A thread has them for as long as this lives. PyTorch may use them in between, in other shapes.
struct Registers {
  explicit Registers(const Shapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }
  Registers(const Registers&) = delete;
  Registers& operator=(const Registers&) = delete;
  ~Registers() { asm volatile("tilerelease"); }

  template <int kTile>
  void clear() const {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  // Rows are `pitch` bytes apart.
  template <int kTile>
  void load(const void* source, int64_t pitch) const {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(source), "r"(pitch), "i"(kTile)
                 : "memory");
  }

  template <int kTile>
  void store(void* target, int64_t pitch) const {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(target), "r"(pitch), "i"(kTile)
                 : "memory");
  }

  // sums[i][j] += left[i][4k + b] * right[k][4j + b], over all k and the four b, of signed bytes.
  template <int kSums, int kLeft, int kRight>
  void multiply() const {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
  }
};

}  // namespace moeq::cpu::amx
