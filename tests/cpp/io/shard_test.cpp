// Shards. The formats themselves are tested from Python, against other tools.
#include <unistd.h>

#include <fstream>
#include <locale>

#include "core/crc32c.hpp"
#include "core/error.hpp"
#include "formats/common/reader.hpp"
#include "io/shard_writer.hpp"
#include "io/tensor_store.hpp"
#include "support/support.hpp"

namespace moeq::testing {
namespace {

class ShardTest : public ::testing::Test {
 protected:
  void SetUp() override { create_directory(folder_); }
  void TearDown() override {
    remove_all(folder_);
    std::locale::global(std::locale::classic());
  }

  static WriteItem filled(const std::string& name, int64_t bytes, int64_t written) {
    return {{{name, DType::UInt8, {bytes}}}, [=](const TensorSink& sink) {
              sink(0, 0, std::vector(written, static_cast<std::byte>(bytes)));
            }};
  }

  void write(const std::vector<WriteItem>& items, const Progress& progress = {},
             const ShardOptions& options = {}) const {
    ShardWriter(folder_, items, progress, options).finish();
  }

  Path folder_ = std::filesystem::temp_directory_path() / concat("moeq-test-", getpid());
};

TEST_F(ShardTest, TensorsAreSplitIndexedAlignedAndCounted) {
  const std::vector<int64_t> sizes = {3, 1024, 6, 5000, 512, 0};
  std::vector<WriteItem> items;
  items.reserve(sizes.size());
  for (const int64_t size : sizes) items.push_back(filled(concat("t", size), size, size));
  std::vector<int64_t> progress;
  ShardWriter writer(folder_, items,
                     [&](int64_t done, int64_t total) { progress.push_back(total - done); },
                     {.shard_bytes = 2000});
  for (std::size_t end = 1; end < items.size(); ++end) writer.write_until(end);
  writer.finish();
  EXPECT_EQ(progress, (std::vector<int64_t>{6542, 5518, 5512, 512, 0, 0}));

  const TensorStore store(folder_);
  store.require_all_tensors();
  for (const int64_t size : sizes) {
    EXPECT_EQ(store.at(concat("t", size)).read_elements<std::byte>(0, size),
              std::vector(size, static_cast<std::byte>(size)));
  }
  EXPECT_EQ(store.at("t5000").file->path().filename(), "model-00002-of-00003.safetensors");
  EXPECT_EQ(store.at("t1024").offset % 512, 0);
  EXPECT_EQ(store.at("t6").offset % 2, 0);
}

TEST_F(ShardTest, ItemsThatAreMadeAtOnceAreCountedTogether) {
  std::vector<WriteItem> items;
  for (int size = 100; size < 200; ++size) items.push_back(filled(concat("t", size), size, size));
  std::vector<int64_t> progress;
  write(items, [&](int64_t done, int64_t /*total*/) { progress.push_back(done); });
  EXPECT_EQ(progress, std::vector<int64_t>{14950});
  const TensorStore store(folder_);
  for (int size = 100; size < 200; ++size) {
    EXPECT_EQ(store.at(concat("t", size)).read_elements<std::byte>(0, size),
              std::vector(size, static_cast<std::byte>(size)));
  }
}

TEST_F(ShardTest, TheProgramsLocaleChangesNoNameAndNoChecksum) {
  struct InThousands : std::numpunct<char> {
   protected:
    [[nodiscard]] std::string do_grouping() const override { return "\3"; }
  };
  std::locale::global(std::locale(std::locale::classic(), new InThousands));
  write({filled(concat("t", 1000), 32, 32), filled("u", 1, 1)}, {}, {.shard_bytes = 32});
  const TensorStore store(folder_);
  const StoredTensor& tensor = store.at("t1000");
  EXPECT_EQ(tensor.file->path().filename(), "model-00001-of-00002.safetensors");
  EXPECT_EQ(tensor.checksum, crc32c(tensor.read_elements<std::byte>(0, 32)));
}

TEST_F(ShardTest, ATensorThatIsNotWrittenInFullIsRefused) {
  EXPECT_THROW(write({filled("t", 10, 9)}), Error);
}

TEST_F(ShardTest, MoreThanTheDiskHoldsIsRefusedBeforeAnyFileIsMade) {
  EXPECT_THROW(write({filled("t", int64_t{1} << 60, 0)}), Error);
  EXPECT_TRUE(is_empty(folder_));
}

// This is how a block reaches a GPU.
TEST_F(ShardTest, ABlockReadInPiecesIsWholeAndChecked) {
  Random random(3);
  const Layer layer = Layer::uniform(scheme_named("w4afp8"), 1, 256, 128, random);
  const std::vector<std::byte> expected(layer.bytes.get(),
                                        layer.bytes.get() + layer.layout.bytes());
  write({{{{"block", DType::UInt8, {layer.layout.bytes()}}},
          [&](const TensorSink& sink) { sink(0, 0, expected); }}});
  const TensorStore store(folder_);
  const StoredBlock packed{.packed = &store.at("block"), .packed_layout = layer.layout.block(0)};
  const auto read_in_pieces = [&](const StoredBlock& block) {
    std::vector<std::byte> bytes(expected.size());
    BlockStream stream(block);
    for (std::size_t first = 0; first < bytes.size(); first += 7000) {
      stream.read({&bytes[first], std::min<std::size_t>(7000, bytes.size() - first)});
    }
    return bytes;
  };
  EXPECT_EQ(read_in_pieces(packed), expected);
  EXPECT_EQ(read_in_pieces({.matrices = layer.sources[0]}), expected);

  std::fstream(packed.packed->file->path())
      .seekp(packed.packed->offset + 9)
      .put(static_cast<char>(~expected[9]));
  EXPECT_THROW(read_in_pieces(packed), Error);
}

}  // namespace
}  // namespace moeq::testing
