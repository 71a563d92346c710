#include "core/tensor.hpp"

#include <cstring>

#include "core/cpu_features.hpp"
#include "core/error.hpp"
#include "core/float_formats.hpp"

namespace moeq {
namespace {

std::uint16_t load_16(const void* source, std::size_t index) {
  std::uint16_t bits = 0;
  std::memcpy(&bits, static_cast<const char*>(source) + (2 * index), 2);
  return bits;
}

void store_16(void* target, std::size_t index, std::uint16_t bits) {
  std::memcpy(static_cast<char*>(target) + (2 * index), &bits, 2);
}

}  // namespace

const char* dtype_name(DType dtype) {
  switch (dtype) {
    case DType::BFloat16: return "bf16";
    case DType::Float16: return "fp16";
    case DType::Float32: return "fp32";
    case DType::Float8: return "fp8";
    case DType::Int8: return "int8";
    case DType::UInt8: return "uint8";
    case DType::Int32: return "int32";
    case DType::Int64: return "int64";
  }
  return "unknown";
}

int64_t dtype_bytes(DType dtype) {
  switch (dtype) {
    case DType::BFloat16:
    case DType::Float16: return 2;
    case DType::Float32:
    case DType::Int32: return 4;
    case DType::Int64: return 8;
    case DType::Float8:
    case DType::Int8:
    case DType::UInt8: break;
  }
  return 1;
}

std::string shape_text(const Shape& shape) {
  std::string text = "[";
  for (const int64_t size : shape) text += concat(text.size() > 1 ? ", " : "", size);
  return text + "]";
}

std::string device_name(Device device) {
  return device.is_cuda() ? concat("cuda:", device.cuda_index) : "cpu";
}

MOEQ_VECTORIZED void widen(const void* source, DType dtype, std::span<float> target) {
  if (dtype == DType::BFloat16) {
    for (std::size_t i = 0; i < target.size(); ++i) target[i] = bf16_to_float(load_16(source, i));
  } else if (dtype == DType::Float16) {
    for (std::size_t i = 0; i < target.size(); ++i) target[i] = fp16_to_float(load_16(source, i));
  } else {
    std::memcpy(target.data(), source, target.size_bytes());
  }
}

MOEQ_VECTORIZED void narrow(std::span<const float> source, DType dtype, void* target) {
  if (dtype == DType::BFloat16) {
    for (std::size_t i = 0; i < source.size(); ++i) store_16(target, i, float_to_bf16(source[i]));
  } else if (dtype == DType::Float16) {
    for (std::size_t i = 0; i < source.size(); ++i) store_16(target, i, float_to_fp16(source[i]));
  } else {
    std::memcpy(target, source.data(), source.size_bytes());
  }
}

void transpose(const void* source, int64_t rows, int64_t columns, int64_t size, void* target,
               int64_t pitch) {
  // A few rows at a time stay in the cache.
  const auto move_elements_of = [&](auto bytes) {
    constexpr int64_t kRowsAtOnce = 32;
    for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
      for (int64_t column = 0; column < columns; ++column) {
        for (int64_t row = first; row < std::min(first + kRowsAtOnce, rows); ++row) {
          std::memcpy(at_byte(target, ((column * pitch) + row) * bytes),
                      at_byte(source, ((row * columns) + column) * bytes), bytes);
        }
      }
    }
  };
  if (size == 1) {
    move_elements_of(std::integral_constant<int64_t, 1>());
  } else if (size == 2) {
    move_elements_of(std::integral_constant<int64_t, 2>());
  } else {
    move_elements_of(size);
  }
}

}  // namespace moeq
