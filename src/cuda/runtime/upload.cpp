#include "cuda/runtime/upload.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>

#include "cuda/runtime/launch.hpp"

namespace moeq::cuda {
namespace {

constexpr int64_t kPieceBytes = int64_t{2} << 20;
constexpr int kMaxPieces = 64;

}  // namespace

// Nothing of it is ever freed: CUDA may be gone by the time that static objects are destroyed.
class Upload::Channel {
  struct Piece {
    void* memory = nullptr;
    cudaEvent_t sent = nullptr;
  };

 public:
  static Channel& of(int device) {
    static std::mutex mutex;
    static std::map<int, Channel> channels;
    const std::scoped_lock lock(mutex);
    return channels.try_emplace(device, device).first->second;
  }

  explicit Channel(int device) : device(device) {
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  }

  // Between uploads, when every piece is in the queue.
  void grow_to(int pieces) {
    while (std::ssize(queue_) < pieces) {
      Piece piece;
      check(cudaEventCreateWithFlags(&piece.sent, cudaEventDisableTiming), "creating an event");
      check(cudaHostAlloc(&piece.memory, kPieceBytes, cudaHostAllocDefault), "pinning memory");
      queue_.push_back(piece);
    }
  }

  void send_piece(std::byte* target, int64_t bytes, const Fill& fill) {
    const Piece piece = take_oldest();
    try {
      check(cudaEventSynchronize(piece.sent), "uploading");
      fill({static_cast<std::byte*>(piece.memory), static_cast<std::size_t>(bytes)});
      check(cudaMemcpyAsync(target, piece.memory, bytes, cudaMemcpyHostToDevice, stream),
            "uploading");
      check(cudaEventRecord(piece.sent, stream), "uploading");
    } catch (...) {
      put_back(piece);
      throw;
    }
    put_back(piece);
  }

  int device;
  cudaStream_t stream = nullptr;
  std::mutex in_use;

 private:
  Piece take_oldest() {
    std::unique_lock lock(mutex_);
    has_piece_.wait(lock, [&] { return !queue_.empty(); });
    const Piece piece = queue_.front();
    queue_.pop_front();
    return piece;
  }

  void put_back(const Piece& piece) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(piece);
    has_piece_.notify_one();
  }

  std::mutex mutex_;
  std::condition_variable has_piece_;
  std::deque<Piece> queue_;
};

Upload::Upload(int device, int threads)
    : current_(device), channel_(&Channel::of(device)), turn_(channel_->in_use) {
  channel_->grow_to(std::min(2 * threads, kMaxPieces));
}

Upload::~Upload() { cudaStreamSynchronize(channel_->stream); }

void Upload::send(std::byte* target, int64_t bytes, const Fill& fill) {
  const CurrentDevice current(channel_->device);
  for (int64_t first = 0; first < bytes; first += kPieceBytes) {
    channel_->send_piece(target + first, std::min(kPieceBytes, bytes - first), fill);
  }
}

int Upload::device() const { return channel_->device; }

void* Upload::stream() const { return channel_->stream; }

void Upload::finish() { check(cudaStreamSynchronize(channel_->stream), "uploading"); }

}  // namespace moeq::cuda
