#include <algorithm>
#include <cstring>
#include <set>

#include "base/copy_bytes.h"
#include "base/elements.h"
#include "graph/onnx/adapters.h"
#include "graph/onnx/inference_mode.h"
#include "graph/onnx/onnx.h"
#include "graph/onnx/onnx_model.h"
#include "graph/onnx/stages.h"
#include "graph/onnx/weight_record.h"
#include "graph/onnx/wire.h"
#include "io/sources.h"

namespace troupe::graph {
namespace importer {
namespace {

namespace fs = std::filesystem;

/// Smaller tensors stay in the model file, since other runtimes' shape inference does not look outside it.
constexpr std::size_t external_bytes_min = 1024;

/// Lets a reader map each tensor.
constexpr std::size_t external_alignment = 4096;

constexpr std::size_t copied_part_bytes = 4 << 20;

struct Destination {
  const io::OutputFile* file = nullptr;
  std::size_t offset = 0;
};

void copy_unchanged(const io::StoredTensor& tensor, const Destination& to) {
  io::copy_in_chunks(tensor.type.bytes().count(), tensor.read,
                     [&](std::size_t offset, auto part) { to.file->write(to.offset + offset, part); });
}

void write_transposed(const Tensor& matrix, const Destination& to) {
  const std::size_t width = byte_width(matrix.element());
  const std::size_t rows = matrix.shape()[0];
  const std::size_t columns = matrix.shape()[1];
  const std::byte* elements = matrix.bytes().data();
  const std::size_t band = std::max<std::size_t>(1, copied_part_bytes / (rows * width));
  for (std::size_t first = 0; first < columns; first += band) {
    const std::size_t count = std::min(band, columns - first);
    std::vector<std::byte> part(count * rows * width);
    for (std::size_t row = 0; row < rows; ++row) {
      for (std::size_t column = 0; column < count; ++column) {
        std::memcpy(&part[(column * rows + row) * width], elements + (row * columns + first + column) * width,
                    width);
      }
    }
    to.file->write(to.offset + first * rows * width, part);
  }
}

/// Only a parameter with a transposed copy is ever whole in memory.
void write_trained(const ModelParameter& parameter, const TrainedBytes& bytes,
                   const std::vector<Destination>& straight, const std::vector<Destination>& transposed) {
  const Tensor whole = transposed.empty() ? Tensor{} : Tensor{parameter.type};
  const std::size_t size = parameter.type.bytes().count();
  std::size_t written = 0;
  bytes([&](std::size_t offset, std::span<const std::byte> part) {
    ensure(offset == written && part.size() <= size - written,
           "trained bytes ascend, within their parameter");
    for (const Destination& to : straight) to.file->write(to.offset + offset, part);
    if (!transposed.empty()) copy_bytes(part, whole.bytes().subspan(offset));
    written += part.size();
  });
  ensure(written == size, "trained bytes fill their parameter");
  for (const Destination& to : transposed) write_transposed(whole, to);
}

void write_tensors(const OnnxModel& model, const std::vector<Destination>& destinations,
                   const std::vector<TrainedBytes>& trained) {
  std::vector<std::vector<std::size_t>> copies(model.parameters.size());
  for (std::size_t tensor = 0; tensor < model.tensors.size(); ++tensor) {
    if (const auto parameter = model.uses[tensor].parameter) {
      copies[*parameter].push_back(tensor);
    } else {
      copy_unchanged(model.tensors[tensor].contents, destinations[tensor]);
    }
  }
  for (ParameterIndex parameter = 0; parameter < std::ssize(copies); ++parameter) {
    const TrainedBytes& bytes = trained[parameter];
    std::vector<Destination> straight;
    std::vector<Destination> transposed;
    for (const std::size_t tensor : copies[parameter]) {
      if (!bytes) copy_unchanged(model.tensors[tensor].contents, destinations[tensor]);
      (model.uses[tensor].transposed ? transposed : straight).push_back(destinations[tensor]);
    }
    if (bytes) write_trained(model.parameters[parameter], bytes, straight, transposed);
  }
}

void refer_to_data(onnx::TensorProto& tensor, const fs::path& data, Extent extent) {
  tensor.set_data_location(onnx::TensorProto::EXTERNAL);
  for (const auto& [key, value] : {std::pair{"location", data.filename().string()},
                                   {"offset", std::to_string(extent.offset)},
                                   {"length", std::to_string(extent.size)}}) {
    onnx::StringStringEntryProto& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
}

fs::path data_path(const fs::path& model, int generation) {
  return model.string() + (generation == 0 ? "" : fmt::format(".{}", generation)) + ".data";
}

/// The model that is being replaced needs its own data until the new one is in place.
fs::path unused_data_path(const fs::path& model) {
  int generation = 0;
  while (fs::exists(fs::symlink_status(data_path(model, generation)))) ++generation;
  return data_path(model, generation);
}

/// The data files that the model now at `path` reads, and that are named after it.
std::set<fs::path> own_data_files(const fs::path& path) {
  std::set<fs::path> files;
  for (const std::string& name : data_locations(path)) {
    if (name.starts_with(path.filename().string() + '.') && name.ends_with(".data") &&
        name.find('/') == std::string::npos)
      files.insert(path.parent_path() / name);
  }
  return files;
}

std::size_t inline_size(const OnnxModel& model) {
  constexpr std::size_t framing_max = 64;
  std::size_t size = model.message->ByteSizeLong();
  for (const SourceTensor& tensor : model.tensors) size += tensor.contents.type.bytes().count() + framing_max;
  for (const auto& [step, adapter] : model.adapters)
    size += (model.parameters[adapter.down].type.bytes() + model.parameters[adapter.up].type.bytes()).count();
  return size;
}

WeightRecord record_of(const OnnxModel& model, const std::vector<TrainedBytes>& trained) {
  WeightRecord record;
  for (std::size_t index = 0; index < model.parameters.size(); ++index) {
    const ModelParameter& parameter = model.parameters[index];
    std::vector<std::string> names{parameter.name};
    names.insert(names.end(), parameter.tied_copies.begin(), parameter.tied_copies.end());
    if (names.size() > 1) record.ties.push_back(names);
    const Provenance::Kind kind = parameter.provenance.kind;
    if (parameter.learnable && (trained[index] || kind == Provenance::Kind::parameter)) {
      record.parameters.insert(record.parameters.end(), names.begin(), names.end());
    } else if (kind == Provenance::Kind::buffer) {
      record.buffers.insert(record.buffers.end(), names.begin(), names.end());
    }
  }
  return record;
}

void write_model(const OnnxModel& model, const io::OutputFile& file, const io::OutputFile* data,
                 const TrainedContents& contents, const SaveOptions& options) {
  onnx::ModelProto message = *model.message;
  std::vector<TrainedBytes> trained;
  trained.reserve(model.parameters.size());
  const TrainedContents merged = options.stages ? contents : with_adapters_merged(model, contents);
  for (ParameterIndex index = 0; index < std::ssize(model.parameters); ++index)
    trained.push_back(merged(index));
  if (model.ties_are_settled) write_record(record_of(model, trained), message);
  if (options.stages) {
    annotate_stages(model, *options.stages, message);
  } else if (options.for_inference) {
    set_inference_mode(message);
  }
  std::vector<onnx::TensorProto*> tensors = tensors_of(message);
  std::vector<io::StoredTensor> sources = transformed(model.tensors, &SourceTensor::contents);
  if (!options.stages) {
    for (auto& [tensor, source] : write_branches(model, contents, message)) {
      tensors.push_back(tensor);
      sources.push_back(std::move(source));
    }
  }
  std::vector<Destination> destinations(tensors.size());
  std::unordered_map<const onnx::TensorProto*, std::size_t> indices;
  std::unordered_map<const onnx::TensorProto*, std::size_t> inline_sizes;
  for (std::size_t index = 0, data_end = 0; index < tensors.size(); ++index) {
    const std::size_t size = sources[index].type.bytes().count();
    if (data && size >= external_bytes_min) {
      destinations[index] = {data, divide_up(data_end, external_alignment) * external_alignment};
      refer_to_data(*tensors[index], data->path(), {destinations[index].offset, size});
      data_end = destinations[index].offset + size;
    } else {
      indices.emplace(tensors[index], index);
      inline_sizes.emplace(tensors[index], size);
    }
  }
  std::size_t offset = 0;
  for (const Piece& piece : serialize_around_weights(message, inline_sizes)) {
    file.write(offset, piece.bytes);
    offset += piece.bytes.size();
    if (piece.tensor) destinations[indices.at(piece.tensor)] = {&file, offset};
    offset += piece.room;
  }
  write_tensors(model, destinations, trained);
  for (std::size_t index = model.tensors.size(); index < tensors.size(); ++index)
    copy_unchanged(sources[index], destinations[index]);
}

}  // namespace
}  // namespace importer

void save_onnx(const Model& model, const std::filesystem::path& path, const TrainedContents& contents,
               const SaveOptions& options) {
  using namespace importer;
  const auto* source = dynamic_cast<const OnnxModel*>(&model);
  if (!source) refuse("only a model that was loaded from an ONNX file can be saved as one");
  io::OutputFile file{path};
  if (inline_size(*source) <= options.single_file_max.count()) {
    write_model(*source, file, nullptr, contents, options);
    file.commit();
    return;
  }

  const std::set<fs::path> superseded = own_data_files(path);
  io::OutputFile data{unused_data_path(path)};
  write_model(*source, file, &data, contents, options);
  data.commit();
  file.commit();
  for (const fs::path& old : superseded) {
    std::error_code ignored;  // The save has succeeded, and a leftover file harms nothing.
    if (old.filename() != data.path().filename()) fs::remove(old, ignored);
  }
}

}  // namespace troupe::graph
