// Quantizing at load gives the same bytes on the GPU as on the CPU.
#include <gtest/gtest.h>

#include <random>

#include "core/tensor.hpp"
#include "cuda/runtime/device.hpp"
#include "moe/loading.hpp"

namespace moeq {
namespace {

constexpr int64_t kExperts = 2;

struct Weights {
  Weights(Shape shape, DType dtype)
      : shape(std::move(shape)),
        dtype(dtype),
        bytes(kExperts * this->shape[1] * this->shape[2] * dtype_bytes(dtype)) {
    std::mt19937 random(1);
    std::student_t_distribution<float> heavy_tails(3);
    const int64_t columns = this->shape[2];
    // Rows of zeros, of subnormal numbers and of large ones, and rows full of ties.
    const bool is_half = dtype == DType::Float16;
    const std::array sizes = {0.02F, 0.0F, is_half ? 1e-7F : 1e-39F, is_half ? 1.0F : 1e30F, 1.0F};
    std::vector<float> values(columns);
    for (int64_t row = 0; row < kExperts * this->shape[1]; ++row) {
      const std::size_t kind = row / 128 == 1 ? 1 : (row % 7 == 0 ? row % 5 : 0);
      for (float& value : values) value = sizes[kind] * heavy_tails(random);
      if (kind == 4) std::ranges::transform(values, values.begin(), std::roundf);
      narrow(values, dtype, &bytes[row * columns * dtype_bytes(dtype)]);
    }
  }

  TensorView view(Device device) {
    if (!device.is_cuda()) return {bytes.data(), dtype, shape};
    on_gpu = cuda::allocate(0, std::ssize(bytes));
    cuda::copy(0, on_gpu.get(), bytes.data(), std::ssize(bytes));
    return {on_gpu.get(), dtype, shape, device};
  }

  Shape shape;
  DType dtype;
  std::vector<std::byte> bytes;
  Buffer on_gpu{};
};

struct FloatExperts {
  FloatExperts(int64_t hidden, int64_t size, DType dtype)
      : gate_up({kExperts, 2 * size, hidden}, dtype), down({kExperts, hidden, size}, dtype) {}

  // The target starts as 0xFF bytes.
  std::vector<std::byte> load(const Quantization& request, Device from, Device to) {
    const auto source = LayerSource::quantizing(gate_up.view(from), down.view(from), request);
    const int64_t size = source.layout().bytes();
    std::vector<std::byte> result(size, std::byte{0xFF});
    if (!to.is_cuda()) {
      source.read_into({result.data(), DType::UInt8, {size}});
      return result;
    }
    const Buffer target = cuda::allocate(0, size);
    cuda::copy(0, target.get(), result.data(), size);
    source.read_into({target.get(), DType::UInt8, {size}, to});
    cuda::copy(0, result.data(), target.get(), size);
    return result;
  }

  void expect_same_bytes(const Quantization& request) {
    const std::vector<std::byte> expected = load(request, Device::cpu(), Device::cpu());
    for (const Device from : {Device::cpu(), Device::cuda()}) {
      const std::vector<std::byte> found = load(request, from, Device::cuda());
      EXPECT_EQ(std::ranges::mismatch(found, expected).in1 - found.begin(), std::ssize(expected))
          << request.scheme << ", " << request.rounding << ", " << dtype_name(down.dtype) << " "
          << shape_text(down.shape) << " on " << device_name(from);
    }
  }

  Weights gate_up;
  Weights down;
};

class GpuRoundingTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (cuda::device_count() == 0) GTEST_SKIP() << "this machine has no GPU";
  }
};

TEST_F(GpuRoundingTest, EverySchemeRoundingAndDtype) {
  for (const DType dtype : {DType::BFloat16, DType::Float16, DType::Float32}) {
    FloatExperts experts(331, 192, dtype);
    for (const char* scheme :
         {"w4afp8", "w8a8", "w4a16", "w4a16-asym", "w4a8", "fp8-block", "fp8-channel"}) {
      experts.expect_same_bytes({.scheme = scheme, .rounding = "search"});
      experts.expect_same_bytes({.scheme = scheme, .rounding = "minmax"});
    }
    for (const char* scheme : {"w4afp8", "fp8-block"})
      experts.expect_same_bytes({.scheme = scheme, .rounding = "fastdeploy"});
  }
}

TEST_F(GpuRoundingTest, EveryRotationAndMatricesOfSeveralParts) {
  FloatExperts experts(2600, 1024, DType::BFloat16);
  for (const int block : {1, 2, 32, 512, 1024})
    experts.expect_same_bytes({.scheme = "w4afp8", .hadamard_block = block});
  experts.expect_same_bytes({.scheme = "fp8-block"});
}

TEST_F(GpuRoundingTest, TheSmallestAndTheLongestRows) {
  for (const char* scheme : {"w4afp8", "w8a8", "w4a16-asym", "fp8-block"}) {
    FloatExperts(1, 1, DType::BFloat16).expect_same_bytes({.scheme = scheme});
    FloatExperts(kMaxColumns, 3, DType::Float32).expect_same_bytes({.scheme = scheme});
  }
}

TEST_F(GpuRoundingTest, RefusesWhatTheCpuRefusesInTheSameWords) {
  // The last is finite, but its rotation is not.
  for (const float value : {NAN, -INFINITY, 3e38F}) {
    FloatExperts experts(200, 128, DType::Float32);
    std::fill_n(at_byte<float>(experts.down.bytes.data(), 0) + ((200 + 77) * 128), 128, value);
    std::vector<std::string> messages;
    for (const Device device : {Device::cpu(), Device::cuda()}) {
      try {
        experts.load({}, Device::cpu(), device);
      } catch (const Error& error) {
        messages.emplace_back(error.what());
      }
    }
    ASSERT_EQ(messages.size(), 2) << value;
    EXPECT_EQ(messages[1], messages[0]);
    EXPECT_TRUE(messages[1].starts_with("down[1]: found NaN or Inf")) << messages[1];
  }
}

}  // namespace
}  // namespace moeq
