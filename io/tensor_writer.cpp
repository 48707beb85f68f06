#include "io/tensor_writer.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "base/errors.h"
#include "base/text.h"
#include "io/checksum.h"
#include "io/encoding.h"
#include "io/format.h"
#include "io/npy.h"
#include "io/npz.h"
#include "io/safetensors.h"
#include "io/sources.h"

namespace troupe::io {
namespace {

using Framer = Frame (*)(std::span<FramedTensor>);

Framer framer_for(const std::filesystem::path& path, std::size_t tensor_count) {
  switch (format_of(path)) {
    case Format::npz: return frame_npz;
    case Format::safetensors: return frame_safetensors;
    case Format::npy:
      if (tensor_count == 1) return frame_npy;
      refuse("{} can hold one tensor, but there are {}; name it .npz or .safetensors", quote(path.string()),
             tensor_count);
    default: refuse("{} must be named .npz, .safetensors or .npy", quote(path.string()));
  }
}

/// A bfloat16 is the upper half of the float32 of the same value.
std::vector<std::byte> widen_bfloat16(std::span<const std::byte> narrow) {
  std::vector<std::byte> wide(2 * narrow.size());
  for (std::size_t index = 0; index < narrow.size(); index += 2)
    std::copy_n(&narrow[index], 2, &wide[2 * index + 2]);
  return wide;
}

}  // namespace

struct TensorWriter::State {
  struct Target {
    TensorType type;  ///< As the caller has it.
    const FramedTensor* framed = nullptr;
    ScatteredChecksum written;
  };

  State(const std::filesystem::path& path, std::size_t tensor_count)
      : framer(framer_for(path, tensor_count)), file(path) {}

  Target& target(std::string_view name) {
    const auto found = targets.find(name);
    if (found == targets.end()) fail("{} was not opened for {}", quote(file.path().string()), quote(name));
    return found->second;
  }

  void put(Target& target, std::size_t offset, std::span<const std::byte> part) const {
    // A part counts only once it is in the file, so a failed write also fails the commit.
    file.write(target.framed->offset + offset, part);
    target.written.add(offset, part);
  }

  Framer framer;
  OutputFile file;
  std::vector<FramedTensor> tensors;
  std::map<std::string, Target, std::less<>> targets;
};

TensorWriter::TensorWriter(const std::filesystem::path& path, const TensorTypes& types)
    : state_(std::make_unique<State>(path, types.size())) {
  const Format format = format_of(path);
  state_->tensors.reserve(types.size());
  for (const auto& [name, type] : types) {
    if (format != Format::npy && (!is_utf8(name) || name.find('\0') != std::string::npos)) {
      refuse("{} cannot hold the name {}, which is not UTF-8 text", quote(path.string()), quote(name));
    }
    const bool widened = type.element == ElementType::bfloat16 && format != Format::safetensors;
    state_->tensors.push_back({name, {widened ? ElementType::float32 : type.element, type.shape}});
    State::Target& target = state_->targets[name];
    target.type = type;
    target.framed = &state_->tensors.back();
  }
  state_->framer(state_->tensors);
}

TensorWriter::~TensorWriter() = default;

void TensorWriter::write(std::string_view name, std::size_t offset, std::span<const std::byte> part) {
  State::Target& target = state_->target(name);
  const std::size_t size = target.type.bytes().count();
  ensure(offset <= size && part.size() <= size - offset, "a part lies in its tensor");
  if (target.type == target.framed->type) return state_->put(target, offset, part);

  ensure(offset % 2 == 0 && part.size() % 2 == 0, "a part is whole elements");
  for (std::size_t done = 0; done < part.size(); done += chunk_bytes) {
    state_->put(target, 2 * (offset + done),
                widen_bfloat16(part.subspan(done, std::min(chunk_bytes, part.size() - done))));
  }
}

memory::ByteSink TensorWriter::sink(std::string_view name) {
  return std::bind_front(&TensorWriter::write, this, std::string_view{state_->target(name).framed->name});
}

std::uint32_t TensorWriter::checksum(std::string_view name) const {
  const State::Target& target = state_->target(name);
  const std::optional<std::uint32_t> checksum = target.written.of_first(target.framed->type.bytes().count());
  if (!checksum) fail("{} was not written whole to {}", quote(name), quote(state_->file.path().string()));
  return *checksum;
}

void TensorWriter::commit() {
  for (FramedTensor& tensor : state_->tensors) tensor.checksum = checksum(tensor.name);
  for (const FramePiece& piece : state_->framer(state_->tensors))
    state_->file.write(piece.offset, piece.bytes);
  state_->file.commit();
}

void write_tensors(const std::filesystem::path& path, StoredTensors tensors) {
  TensorTypes types;
  for (const auto& [name, tensor] : tensors) types[name] = tensor.type;
  TensorWriter writer{path, types};
  for (auto& [name, tensor] : tensors)
    copy_in_chunks(tensor.type.bytes().count(), std::exchange(tensor.read, {}), writer.sink(name));
  writer.commit();
}

void check_output_path(const std::filesystem::path& path, std::size_t tensor_count) {
  framer_for(path, tensor_count);
  const OutputFile trial{path};
}

}  // namespace troupe::io
