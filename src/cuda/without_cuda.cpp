// Stands in for all that calls CUDA, in a build without nvcc.
#include "core/error.hpp"
#include "cuda/common/cache.hpp"
#include "cuda/common/digest.hpp"
#include "cuda/common/exchange.hpp"
#include "cuda/common/router.hpp"
#include "cuda/rounding/rounder.hpp"
#include "cuda/rounding/sweep.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/pinned.hpp"
#include "cuda/runtime/streams.hpp"
#include "cuda/sm80/launcher.hpp"
#include "cuda/sm90/launcher.hpp"

namespace moeq::cuda {
namespace {

[[noreturn]] void refuse() {
  fail("this moeq was built without CUDA; to use a GPU, build it again with nvcc on the PATH");
}

}  // namespace

int device_count() { return 0; }
Gpu describe_gpu(int /*device*/) { refuse(); }
Buffer allocate(int /*device*/, int64_t /*bytes*/) { refuse(); }
void copy(int /*device*/, void* /*target*/, const void* /*source*/, int64_t /*bytes*/) { refuse(); }
void copy(int /*device*/, void* /*target*/, const void* /*source*/, int64_t /*bytes*/,
          void* /*stream*/) {
  refuse();
}
void clear(int /*device*/, void* /*target*/, int64_t /*bytes*/, void* /*stream*/) { refuse(); }
void sm80::run_layer(const Call& /*call*/, const Plan& /*plan*/, const Gpu& /*gpu*/) { refuse(); }
int64_t sm80::run_bare_products(bool /*is_int8*/, int /*device*/, void* /*stream*/) { refuse(); }
void sm90::run_layer(const Call& /*call*/, const Plan& /*plan*/, const Gpu& /*gpu*/) { refuse(); }
void run_step(const exchange::Step& /*step*/, int /*device*/, void* /*stream*/) { refuse(); }
void run_step(const caching::Step& /*step*/, int /*device*/, void* /*stream*/) { refuse(); }
void launch_router_product(const RouterProduct& /*product*/, int /*device*/, void* /*stream*/) {
  refuse();
}
std::optional<Pinned> pin(int /*device*/, const Buffer& /*pages*/, int64_t /*bytes*/) { refuse(); }
bool is_being_captured(int /*device*/, void* /*stream*/) { refuse(); }
void wait_for(int /*device*/) { refuse(); }
void add_digest(const exchange::Digest& /*digest*/, std::uint64_t* /*total*/, int /*device*/,
                void* /*stream*/) {
  refuse();
}
void assert_equal_digests(const int64_t* /*digests*/, int /*count*/, int /*device*/,
                          void* /*stream*/) {
  refuse();
}

CurrentDevice::CurrentDevice(int /*device*/) { refuse(); }
// NOLINTNEXTLINE(performance-trivially-destructible): not so with CUDA.
CurrentDevice::~CurrentDevice() = default;
SideStream::SideStream(int /*device*/) { refuse(); }
void* SideStream::after(int /*device*/, void* /*caller*/) const { refuse(); }
Upload::Upload(int device, int /*threads*/) : current_(device) {}
Upload::~Upload() = default;
void Upload::send(std::byte* /*target*/, int64_t /*bytes*/, const Fill& /*fill*/) { refuse(); }
void Upload::finish() { refuse(); }
bool sweep_on_gpu(const PanelSweep& /*panel*/, std::byte* /*scratch*/, int /*device*/,
                  void* /*stream*/) {
  refuse();
}
void round_blocks(const std::vector<BlockToRound>& /*blocks*/, Upload& /*upload*/) { refuse(); }

}  // namespace moeq::cuda
