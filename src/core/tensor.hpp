// Element types and array views.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "core/integer.hpp"
#include "moeq/types.hpp"

namespace moeq {

using Shape = std::vector<int64_t>;

const char* dtype_name(DType dtype);
int64_t dtype_bytes(DType dtype);

std::string shape_text(const Shape& shape);
std::string device_name(Device device);

// Conversions from and to bf16, fp16 or fp32 elements, which need not be aligned.
void widen(const void* source, DType dtype, std::span<float> target);
void narrow(std::span<const float> source, DType dtype, void* target);

// Source is [rows][columns] of elements of `size` bytes. Each column becomes a row of the target,
// and those start `pitch` elements apart.
void transpose(const void* source, int64_t rows, int64_t columns, int64_t size, void* target,
               int64_t pitch);

template <class T = std::byte>
T* at_byte(void* base, int64_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(base) + offset);
}

template <class T = std::byte>
const T* at_byte(const void* base, int64_t offset) {
  return reinterpret_cast<const T*>(static_cast<const std::byte*>(base) + offset);
}

}  // namespace moeq
