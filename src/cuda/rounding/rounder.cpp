#include "cuda/rounding/rounder.hpp"

#include "core/error.hpp"
#include "core/parallel.hpp"
#include "core/tensor.hpp"
#include "cuda/rounding/round_weights.hpp"
#include "cuda/runtime/current_device.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/launch.hpp"
#include "layout/tile_rows.hpp"

namespace moeq::cuda {
namespace {

// Enough rows to fill the GPU, and few enough that all threads can share one large matrix.
constexpr int64_t kPartBytes = int64_t{4} << 20;

// Whole bands of a matrix, which one launch rounds.
struct Part {
  const StoredFloats* floats;
  RoundingArgs args;
  int rows;
  std::size_t block;

  [[nodiscard]] int64_t row_bytes() const { return args.layout.columns * dtype_bytes(args.dtype); }
  [[nodiscard]] int64_t shared_scales() const {
    const Scheme& scheme = args.rule.scheme;
    return scheme.group_rows > 1
               ? ceil_div(rows, scheme.group_rows) * scheme.groups(args.layout.columns)
               : 0;
  }
  [[nodiscard]] int64_t upload_bytes(int device) const {
    return floats->device == Device::cuda(device) ? 0 : rows * row_bytes();
  }
};

std::vector<Part> parts_of(const std::vector<BlockToRound>& blocks) {
  std::vector<Part> parts;
  for (std::size_t block = 0; block < blocks.size(); ++block) {
    const auto& [source, target] = blocks[block];
    const BlockLayout layout = layout_of(source);
    for (std::size_t index = 0; index < source.size(); ++index) {
      const MatrixSource& matrix = source[index];
      if (!matrix.origin) fail(matrix.name, ": found no floats to round");
      const auto& [floats, rounding] = *matrix.origin;
      const TileRows place = tile_rows_of(layout, index);
      const int64_t band_bytes = kBandRows * matrix.columns * dtype_bytes(floats.dtype);
      const int64_t most_rows = kBandRows * std::max<int64_t>(1, kPartBytes / band_bytes);
      for (int64_t first = 0; first < matrix.rows; first += most_rows) {
        parts.push_back({.floats = &floats,
                         .args = {.dtype = floats.dtype,
                                  .first_row = static_cast<int>(first),
                                  .rule = {matrix.scheme, rounding, floats.dtype},
                                  .layout = place.layout,
                                  .first_tile_row = place.first_tile_row,
                                  .block = target},
                         .rows = static_cast<int>(std::min(most_rows, matrix.rows - first)),
                         .block = block});
      }
    }
  }
  return parts;
}

// Room on the GPU for one part for each thread. All work is in one stream, so a room may be given
// back as soon as its kernel is queued.
class Rooms {
 public:
  Rooms(std::byte* memory, int count, int64_t bytes) {
    for (int i = 0; i < count; ++i) free_.push_back(memory + (i * bytes));
  }

  auto take() {
    const std::scoped_lock lock(mutex_);
    std::byte* room = free_.back();
    free_.pop_back();
    const auto give_back = [this](std::byte* taken) {
      const std::scoped_lock again(mutex_);
      free_.push_back(taken);
    };
    return std::unique_ptr<std::byte, decltype(give_back)>(room, give_back);
  }

 private:
  std::mutex mutex_;
  std::vector<std::byte*> free_;
};

// The kernel only says that a block has failed. The CPU finds the matrix and the row.
[[noreturn]] void explain_failure(const BlockSource& source) {
  for (const MatrixSource& matrix : source)
    parallel_for(matrix.bands(), [&](int64_t band) { (void)matrix.read_band(band); });
  fail(source.front().name, ": the GPU found NaN or Inf where the CPU finds none");
}

}  // namespace

void round_blocks(const std::vector<BlockToRound>& blocks, Upload& upload) {
  if (blocks.empty()) return;
  const int device = upload.device();
  auto* stream = static_cast<cudaStream_t>(upload.stream());
  const std::vector<Part> parts = parts_of(blocks);

  //   | each block's flag | each part's shared scales | the rooms |
  std::vector<int64_t> scales_start = {std::ssize(blocks)};
  int64_t room_bytes = 0;
  for (const Part& part : parts) {
    scales_start.push_back(scales_start.back() + part.shared_scales());
    room_bytes = std::max(room_bytes, round_up(part.upload_bytes(device), kBlockAlignment));
  }
  const int64_t zeroed_bytes = round_up(scales_start.back() * 4, kBlockAlignment);
  const auto room_count = static_cast<int>(std::min<int64_t>(thread_count(), std::ssize(parts)));
  // Freeing it waits for the GPU, so it outlives the kernels even if a read fails.
  const Buffer scratch = allocate(device, zeroed_bytes + (room_count * room_bytes));
  int* integers = at_byte<int>(scratch.get(), 0);
  Rooms rooms(scratch.get() + zeroed_bytes, room_count, room_bytes);

  check(cudaMemsetAsync(integers, 0, zeroed_bytes, stream), "clearing");
  for (const auto& [source, target] : blocks)
    check(cudaMemsetAsync(target, 0, layout_of(source).bytes, stream), "clearing");

  parallel_for(std::ssize(parts), [&](int64_t index) {
    const CurrentDevice of_thread(device);
    const Part& part = parts[index];
    const auto room = rooms.take();
    RoundingArgs args = part.args;
    int64_t position = args.first_row * part.row_bytes();
    const int64_t bytes = part.upload_bytes(device);
    args.floats = bytes == 0 ? part.floats->data + position : room.get();
    args.shared_largest = integers + scales_start[index];
    args.failed = integers + part.block;
    upload.send(room.get(), bytes, [&](std::span<std::byte> piece) {
      part.floats->read(position, piece);
      position += std::ssize(piece);
    });
    launch_rounding(args, part.rows, stream);
  });
  upload.finish();

  std::vector<int> failed(blocks.size());
  copy(device, failed.data(), integers, std::ssize(failed) * 4);
  for (std::size_t block = 0; block < blocks.size(); ++block) {
    if (failed[block] != 0) explain_failure(blocks[block].source);
  }
}

}  // namespace moeq::cuda
