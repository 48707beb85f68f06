#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <thread>

#include "io/catalog.h"
#include "io/checksum.h"
#include "io/file.h"
#include "io/npz.h"
#include "io/samples.h"
#include "io/tensor_writer.h"
#include "support/files.h"
#include "support/throws.h"

namespace troupe::io {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using Entries = std::set<std::string>;

TEST(Text, ReadsTheSameHoweverItWasSaved) {
  const TemporaryFolder folder;
  for (const std::string& saved : {"a\né\n"s, "a\r\né\r\n"s, "a\ré\r"s, "\uFEFFa\r\né\n"s,
                                   "\xFF\xFE\x61\0\r\0\n\0\xE9\0\n\0"s, "\xFE\xFF\0\x61\0\n\0\xE9\0\n"s}) {
    EXPECT_EQ(read_text(folder.write("text", saved)), "a\né\n");
  }
  EXPECT_EQ(read_text(folder.write("text", "")), "");
  EXPECT_EQ(read_text(folder.write("text", std::string(200'000, 'x'))).size(), 200'000U);
  EXPECT_REFUSAL("save it as UTF-8", read_text(folder.write("text", "caf\xE9 au lait")));
  EXPECT_REFUSAL("save it as UTF-8", read_text(folder.write("text", "a\0b\0"s)));
  EXPECT_REFUSAL("Git LFS",
                 read_text(folder.write("text", "version https://git-lfs.github.com/spec/v1\r\n")));
}

TEST(InputFiles, RefuseWhatCannotBeReadInParts) {
  const TemporaryFolder folder;
  const InputFile file{folder.write("digits", "0123456789")};
  EXPECT_EQ(file.read_string(7, 3), "789");
  EXPECT_REFUSAL("digits\" is truncated", file.read_string(7, 4));
  EXPECT_REFUSAL("digits\" is truncated", file.require(2, SIZE_MAX));
  fs::resize_file(file.path(), 8);
  EXPECT_REFUSAL("truncated while it was being read", file.read_string(7, 3));
  ASSERT_EQ(::mkfifo((folder / "pipe").c_str(), S_IRWXU), 0);
  EXPECT_REFUSAL("is a pipe", InputFile{folder / "pipe"}.size());
}

TEST(OutputFiles, AppearWholeOrNotAtAll) {
  const TemporaryFolder folder;
  const fs::path path = folder.write("out", "old");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  OutputFile{path}.write(0, "abandoned");
  {
    const FullDisk full{4};
    EXPECT_ERROR("cannot write \"" + path.string(), write_file(path, "too much"));
  }
  OutputFile file{path};
  file.write(2, "w");
  file.write(0, "ne");
  EXPECT_EQ(contents_of(path), "old");
  file.commit();
  EXPECT_EQ(contents_of(path), "new");
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(entries_of(folder.path()), Entries{"out"});

  EXPECT_REFUSAL("No such file", write_file(folder / "absent/out", ""));
  EXPECT_REFUSAL("does not name a file", write_file(folder.path(), ""));
  EXPECT_REFUSAL("does not name a file", write_file("", ""));
}

TEST(OutputFiles, GoThroughLinksPipesAndOpenFiles) {
  const TemporaryFolder folder;
  fs::create_symlink("target", folder / "link");
  write_file(folder / "link", "linked");
  EXPECT_EQ(contents_of(folder / "target"), "linked");

  // This is what /dev/stdout leads to when the output is appended to a log.
  const Descriptor log{::open((folder / "target").c_str(), O_WRONLY | O_APPEND)};
  write_file("/dev/fd/" + std::to_string(log.number()), " and appended");
  EXPECT_EQ(contents_of(folder / "target"), "linked and appended");

  ASSERT_EQ(::mkfifo((folder / "pipe").c_str(), S_IRWXU), 0);
  const std::string text(300'000, 'x');
  const std::jthread writer{[&] { write_file(folder / "pipe", text); }};
  EXPECT_TRUE(read_text(folder / "pipe") == text);
  EXPECT_TRUE(fs::is_fifo(folder / "pipe"));
}

TEST(Writing, GivesTheBytesThatNumPyDoes) {
  const TemporaryFolder folder;
  const Catalog samples = open_tensors(fixture("types.safetensors"));
  for (const char* name : {"float32", "bfloat16"}) {
    save_tensors(folder / "out.npy", {{"y", load(samples.at(name))}});
    EXPECT_EQ(contents_of(folder / "out.npy"), contents_of(fixture("float32.npy"))) << name;
  }
}

TEST(Writing, KeepsEveryElementTypeAndName) {
  const TemporaryFolder folder;
  const Catalog samples = open_tensors(fixture("types.safetensors"));
  const std::string odd = "/größe \"0\"\n.npy";
  Tensors tensors{{odd, load(samples.at("scalar"))}, {"empty", load(samples.at("empty"))}};
  for (const ElementType element : all_element_types())
    tensors[to_string(element)] = load(samples.at(to_string(element)));
  for (const std::string name : {"out.npz", "out.safetensors"}) {
    save_tensors(folder / name, tensors);
    const Catalog written = open_tensors(folder / name);
    EXPECT_EQ(written.names().size(), tensors.size());
    for (const ElementType element : all_element_types()) {
      const bool widened = element == ElementType::bfloat16 && name == "out.npz";
      expect_counting(written.at(to_string(element)), widened ? ElementType::float32 : element);
    }
    EXPECT_EQ(values_as<float>(written.at(odd)), std::vector{2.5F});
    EXPECT_EQ(load(written.at("empty")).shape(), (Shape{0, 3}));
    save_tensors(folder / name, {});
    EXPECT_TRUE(open_tensors(folder / name).names().empty());
  }
}

TEST(Writing, TakesPartsInAnyOrderFromAnyThread) {
  constexpr std::size_t parts = 300;
  constexpr std::size_t part_bytes = 4000;
  const Tensor tensor{{ElementType::int32, {parts, part_bytes / 4}}};
  std::iota(tensor.values<std::int32_t>().begin(), tensor.values<std::int32_t>().end(), 0);
  std::vector<std::size_t> order(2 * parts);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937{7});

  const TemporaryFolder folder;
  for (const char* name : {"out.npz", "out.safetensors"}) {
    TensorWriter writer{folder / name, {{"a", tensor.type()}, {"b", tensor.type()}}};
    const std::array sinks{writer.sink("a"), writer.sink("b")};
    const auto write_share = [&](std::size_t first) {
      for (std::size_t turn = first; turn < order.size(); turn += 3) {
        const std::size_t offset = order[turn] % parts * part_bytes;
        sinks.at(order[turn] / parts)(offset, tensor.bytes().subspan(offset, part_bytes));
      }
    };
    {
      const std::array threads{std::jthread{write_share, 0}, std::jthread{write_share, 1},
                               std::jthread{write_share, 2}};
    }
    EXPECT_EQ(writer.checksum("a"), checksum_of(text_of(tensor.bytes())));
    writer.commit();
    for (const char* key : {"a", "b"})
      EXPECT_TRUE(bytes_of(open_tensors(folder / name).at(key)) == text_of(tensor.bytes()));
  }
  EXPECT_EQ(checksum_of("123456789"), 0xCBF43926);  // CRC-32's published check value.
}

// The large tensor stays a hole in the file, so this takes neither time nor disk.
TEST(Writing, FramesArchivesPastFourGibibytes) {
  const TensorType large{ElementType::float32, {5, 1 << 28}};
  std::vector<FramedTensor> tensors{{"large", large},
                                    {"last", {ElementType::uint8, {3}}, 0, checksum_of("end")}};
  const TemporaryFolder folder;
  OutputFile file{folder / "large.npz"};
  for (const FramePiece& piece : frame_npz(tensors)) file.write(piece.offset, piece.bytes);
  file.write(tensors.back().offset, "end");
  file.commit();
  const Catalog catalog = open_tensors(file.path());
  EXPECT_EQ(catalog.at("large").type, large);
  EXPECT_EQ(bytes_of(catalog.at("last")), "end");
}

TEST(Writing, NeverCommitsAnIncompleteFile) {
  const TemporaryFolder folder;
  const Tensor tensor = Tensor::of<float>({3}, {1, 2, 3});
  {
    TensorWriter writer{folder / "out.npz", {{"y", tensor.type()}}};
    writer.write("y", 0, tensor.bytes().first(4));
    writer.write("y", 8, tensor.bytes().last(4));
    EXPECT_ERROR("written once", writer.write("y", 0, tensor.bytes().first(8)));
    EXPECT_ERROR("written once", writer.write("y", 4, tensor.bytes().last(8)));
    EXPECT_ERROR("lies in its tensor", writer.write("y", 4, tensor.bytes()));
    EXPECT_ERROR("not opened for \"z\"", writer.sink("z"));
    {
      const FullDisk full{4};
      EXPECT_ERROR("cannot write", writer.write("y", 4, tensor.bytes().subspan(4, 4)));
    }
    EXPECT_ERROR("\"y\" was not written whole", writer.commit());
  }
  EXPECT_REFUSAL("can hold one tensor, but there are 2", check_output_path(folder / "out.npy", 2));
  EXPECT_REFUSAL("must be named .npz", check_output_path(folder / "out.pb", 1));
  EXPECT_REFUSAL("No such file", check_output_path(folder / "absent/out.npz", 1));
  EXPECT_REFUSAL("not UTF-8", save_tensors(folder / "out.npz", {{"caf\xE9", tensor}}));
  EXPECT_REFUSAL("reserved", save_tensors(folder / "out.safetensors", {{"__metadata__", tensor}}));
  check_output_path(folder / "out.npz", 2);
  EXPECT_EQ(entries_of(folder.path()), Entries{});
}

}  // namespace
}  // namespace troupe::io
