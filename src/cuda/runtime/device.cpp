#include "cuda/runtime/device.hpp"

#include <algorithm>
#include <charconv>
#include <map>
#include <mutex>

#include "core/error.hpp"
#include "cuda/runtime/advice.hpp"
#include "cuda/runtime/current_device.hpp"
#include "cuda/runtime/launch.hpp"

namespace moeq::cuda {
namespace {

struct Contexts {
  static const Contexts& of_driver() {
    static const Contexts contexts;
    return contexts;
  }

  decltype(&cuCtxGetCurrent) get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "reading the GPU's properties");
  return value;
}

int shared_bytes_of_sm(int device) {
  constexpr int kLeastKib = 100;
  const int bytes = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  const std::string text = environment_variable("MOEQ_GPU_SHARED_KIB");
  if (text.empty()) return bytes;
  int kib = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, kib).ptr != end || kib < kLeastKib || kib > bytes >> 10)
    fail("MOEQ_GPU_SHARED_KIB: found '", text, "', expected ", kLeastKib, " to ", bytes >> 10);
  return kib << 10;
}

Gpu query_gpu(int device) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for a GPU");
  if (device >= count) fail("found ", count, " GPUs, expected cuda:", device, " among them");
  // Memory delivers about 93% of its nominal rate.
  const double bytes_per_second = 0.93 * 2e3 * attribute(cudaDevAttrMemoryClockRate, device) *
                                  attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8;
  // A GPU that shares the host's memory may report no rate.
  return {attribute(cudaDevAttrMultiProcessorCount, device),
          std::max(bytes_per_second / 1e9, 100.0),
          attribute(cudaDevAttrL2CacheSize, device),
          attribute(cudaDevAttrComputeCapabilityMajor, device),
          attribute(cudaDevAttrComputeCapabilityMinor, device),
          shared_bytes_of_sm(device),
          std::max(attribute(cudaDevAttrClockRate, device) / 1e6, 1.0)};
}

// Lets a kernel use all the shared memory, once per device. Every kernel asks for the same split
// between shared memory and cache, or else consecutive ones could not share an SM. Returns
// whether the kernel can wait for its predecessor by itself.
bool prepare_kernel(const void* kernel) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, bool> prepared;
  int device = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  const std::scoped_lock lock(mutex);
  if (const auto known = prepared.find({device, kernel}); known != prepared.end())
    return known->second;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             describe_gpu(device).shared_bytes - kReservedSharedBytes -
                                 static_cast<int>(attributes.sharedSizeBytes)),
        "raising a kernel's shared memory");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "raising a kernel's shared memory");
  return prepared[{device, kernel}] = attributes.ptxVersion >= 90;
}

std::string describe(cudaError_t status) {
  if (status == cudaErrorNoKernelImageForDevice) {
    return "found no kernels for this GPU in a build for " MOEQ_CUDA_ARCHITECTURES
           ", expected its compute capability in MOEQ_CUDA_ARCHITECTURES";
  }
  if (status != cudaErrorInsufficientDriver && status != cudaErrorUnsupportedPtxVersion)
    return cudaGetErrorString(status);
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return advice_on_driver(driver, CUDART_VERSION, status == cudaErrorUnsupportedPtxVersion);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail("CUDA failed while ", action, ": ", describe(status));
}

CurrentDevice::CurrentDevice(int device) {
  int current = 0;
  check(cudaGetDevice(&current), "finding the current GPU");
  if (const CUresult result = Contexts::of_driver().get(&previous_); result != CUDA_SUCCESS) {
    fail("CUDA failed while finding the current context: error ", static_cast<int>(result));
  }
  has_switched_ = previous_ == nullptr || current != device;
  if (has_switched_) check(cudaSetDevice(device), "selecting a GPU");
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has looked the functions up
CurrentDevice::~CurrentDevice() {
  if (has_switched_) Contexts::of_driver().set(previous_);
}

void launch_in_order(const void* kernel, const void* args, int64_t ctas, int threads,
                     int shared_bytes, cudaStream_t stream) {
  prepare_kernel(kernel);
  void* parameter = const_cast<void*>(args);
  check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(ctas)), dim3(threads), &parameter,
                         shared_bytes, stream),
        "launching a kernel");
}

void launch_dependent(const void* kernel, const void* args, int64_t ctas, int threads,
                      int shared_bytes, cudaStream_t stream) {
  const bool can_wait = prepare_kernel(kernel);
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(ctas)),
                                  .blockDim = dim3(threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(shared_bytes),
                                  .stream = stream,
                                  .attrs = &overlap,
                                  .numAttrs = can_wait ? 1U : 0U};
  void* parameter = const_cast<void*>(args);
  check(cudaLaunchKernelExC(&config, kernel, &parameter), "launching a kernel");
}

int device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

Gpu describe_gpu(int device) {
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  const std::scoped_lock lock(mutex);
  if (!known.contains(device)) known.emplace(device, query_gpu(device));
  return known.at(device);
}

Buffer allocate(int device, int64_t bytes) {
  const CurrentDevice current(device);
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), concat("allocating ", bytes, " bytes").c_str());
  return {static_cast<std::byte*>(memory),
          [device](std::byte* allocated) { release_on(device, [&] { cudaFree(allocated); }); }};
}

void copy(int device, void* target, const void* source, int64_t bytes) {
  const CurrentDevice current(device);
  check(cudaMemcpy(target, source, bytes, cudaMemcpyDefault), "copying");
  // From pageable memory, cudaMemcpy may return while the last piece is still on its way.
  check(cudaStreamSynchronize(nullptr), "copying");
}

void copy(int device, void* target, const void* source, int64_t bytes, void* stream) {
  const CurrentDevice current(device);
  check(
      cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)),
      "copying");
}

void clear(int device, void* target, int64_t bytes, void* stream) {
  const CurrentDevice current(device);
  check(cudaMemsetAsync(target, 0, bytes, static_cast<cudaStream_t>(stream)), "clearing");
}

}  // namespace moeq::cuda
