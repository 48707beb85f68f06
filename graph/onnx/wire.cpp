#include "graph/onnx/wire.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/unknown_field_set.h>

#include <array>
#include <limits>

#include "base/errors.h"
#include "graph/onnx/limits.h"

namespace troupe::graph::importer {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

enum WireType : std::uint8_t { varint = 0, fixed64 = 1, delimited = 2, fixed32 = 5 };

/// A shorter field is not worth a read of its own.
constexpr std::size_t skipped_bytes_min = 1024;

/// A nested graph is three messages deep: node, attribute, graph.
constexpr int message_depth_max = 3 * nesting_max + 4;

[[noreturn]] void refuse_malformed() { refuse("it is not an ONNX model, or it is damaged"); }

bool may_hold_tensors(const FieldDescriptor* field) {
  const auto* type = field ? field->message_type() : nullptr;
  return type == onnx::GraphProto::descriptor() || type == onnx::FunctionProto::descriptor() ||
         type == onnx::NodeProto::descriptor() || type == onnx::AttributeProto::descriptor() ||
         type == onnx::TensorProto::descriptor();
}

/// Whether the field's bytes are the elements as they lie in memory.
bool holds_elements(const onnx::TensorProto& tensor, int number) {
  using onnx::TensorProto;
  return number == TensorProto::kRawDataFieldNumber ||
         (number == TensorProto::kFloatDataFieldNumber && tensor.data_type() == TensorProto::FLOAT) ||
         (number == TensorProto::kDoubleDataFieldNumber && tensor.data_type() == TensorProto::DOUBLE);
}

class PartialParser {
 public:
  explicit PartialParser(const io::InputFile& file) : file_(file) {}

  void parse(Message& message, Extent extent, int depth) {
    if (depth > message_depth_max) refuse("its graphs are nested more than {} deep", nesting_max);
    const std::size_t end = extent.offset + extent.size;
    std::size_t unparsed = extent.offset;
    for (std::size_t position = unparsed; position < end;) {
      const auto [number, body] = field_at(position, end);
      if (body.size >= skipped_bytes_min) {
        merge(message, unparsed, position);
        unparsed = take_large(message, number, body, depth) ? body.offset + body.size : position;
      }
      position = body.offset + body.size;
    }
    merge(message, unparsed, end);
  }

  Extents extents;

 private:
  bool take_large(Message& message, int number, Extent body, int depth) {
    if (const auto* tensor = dynamic_cast<onnx::TensorProto*>(&message)) {
      if (!holds_elements(*tensor, number)) return false;
      extents[tensor] = body;
      return true;
    }
    const FieldDescriptor* field = message.GetDescriptor()->FindFieldByNumber(number);
    if (!may_hold_tensors(field)) return false;
    const auto& reflection = *message.GetReflection();
    parse(field->is_repeated() ? *reflection.AddMessage(&message, field)
                               : *reflection.MutableMessage(&message, field),
          body, depth + 1);
    return true;
  }

  std::pair<int, Extent> field_at(std::size_t position, std::size_t end) const {
    std::array<std::uint8_t, 16> header{};
    const std::size_t count = std::min(header.size(), end - position);
    file_.read(position, std::as_writable_bytes(std::span{header}.first(count)));
    CodedInputStream input{header.data(), static_cast<int>(count)};
    const std::uint32_t tag = input.ReadTag();
    std::uint64_t size = 0;
    std::uint64_t value = 0;
    bool sound = tag >> 3U != 0;
    switch (tag & 7U) {
      case varint: sound = sound && input.ReadVarint64(&value); break;
      case delimited: sound = sound && input.ReadVarint64(&size); break;
      case fixed64: size = 8; break;
      case fixed32: size = 4; break;
      default: sound = false;
    }
    if (!sound) refuse_malformed();
    const std::size_t start = position + input.CurrentPosition();
    if (size > end - start) {
      if (end != file_.size()) refuse_malformed();
      refuse("it is truncated, or is not an ONNX model: a part of {} bytes starts {} bytes before its end",
             size, end - start);
    }
    return {static_cast<int>(tag >> 3U), {start, size}};
  }

  void merge(Message& message, std::size_t begin, std::size_t end) const {
    if (begin == end) return;
    if (end - begin > std::numeric_limits<int>::max()) refuse_malformed();
    if (!message.MergeFromString(file_.read_string(begin, end - begin))) refuse_malformed();
  }

  const io::InputFile& file_;
};

std::vector<const FieldDescriptor*> fields_with_tensors(const Message& message) {
  std::vector<const FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  std::erase_if(fields, [](const FieldDescriptor* field) { return !may_hold_tensors(field); });
  return fields;
}

std::vector<Message*> children(Message& message, const FieldDescriptor* field) {
  const auto& reflection = *message.GetReflection();
  if (!field->is_repeated()) return {reflection.MutableMessage(&message, field)};
  std::vector<Message*> all(reflection.FieldSize(message, field));
  for (int index = 0; Message * &child : all)
    child = reflection.MutableRepeatedMessage(&message, field, index++);
  return all;
}

void collect_tensors(Message& message, std::vector<onnx::TensorProto*>& tensors) {
  if (auto* tensor = dynamic_cast<onnx::TensorProto*>(&message)) tensors.push_back(tensor);
  for (const FieldDescriptor* field : fields_with_tensors(message)) {
    for (Message* child : children(message, field)) collect_tensors(*child, tensors);
  }
}

std::string field_header(int number, std::size_t size) {
  std::array<std::uint8_t, 16> header{};
  std::uint8_t* end = CodedOutputStream::WriteTagToArray(number << 3U | delimited, header.data());
  return {header.data(), CodedOutputStream::WriteVarint64ToArray(size, end)};
}

std::size_t size_of(const std::vector<Piece>& pieces) {
  std::size_t size = 0;
  for (const Piece& piece : pieces) size += piece.bytes.size() + piece.room;
  return size;
}

void append_piece(std::vector<Piece>& pieces, const Piece& piece) {
  if (pieces.empty() || pieces.back().tensor) pieces.emplace_back();
  pieces.back().bytes += piece.bytes;
  pieces.back().tensor = piece.tensor;
  pieces.back().room = piece.room;
}

std::vector<Piece> pieces_of(Message& message,
                             const std::unordered_map<const onnx::TensorProto*, std::size_t>& sizes) {
  // The message's own fields go first, since tools tell an ONNX file by its opening bytes.
  std::vector<Piece> pieces(1);
  for (const FieldDescriptor* field : fields_with_tensors(message)) {
    for (Message* child : children(message, field)) {
      const std::vector<Piece> inner = pieces_of(*child, sizes);
      append_piece(pieces, {field_header(field->number(), size_of(inner))});
      for (const Piece& piece : inner) append_piece(pieces, piece);
    }
    message.GetReflection()->ClearField(&message, field);
  }
  pieces.front().bytes.insert(0, message.SerializeAsString());
  if (const auto found = sizes.find(dynamic_cast<onnx::TensorProto*>(&message)); found != sizes.end()) {
    const auto& [tensor, size] = *found;
    append_piece(pieces, {field_header(onnx::TensorProto::kRawDataFieldNumber, size), tensor, size});
  }
  return pieces;
}

}  // namespace

Extents parse_around_weights(const io::InputFile& file, onnx::ModelProto& model) {
  PartialParser parser{file};
  parser.parse(model, {0, file.size()}, 0);
  if (!model.has_graph()) refuse("it holds no graph, so it is truncated or is not an ONNX model");
  return std::move(parser.extents);
}

std::set<std::string> data_locations(const std::filesystem::path& onnx_file) {
  onnx::ModelProto message;
  try {
    parse_around_weights(io::InputFile{onnx_file}, message);
  } catch (const Refusal&) {
    return {};
  }
  std::set<std::string> locations;
  for (const onnx::TensorProto* tensor : tensors_of(message)) {
    for (const auto& entry : tensor->external_data()) {
      if (entry.key() == "location") locations.insert(entry.value());
    }
  }
  return locations;
}

std::vector<onnx::TensorProto*> tensors_of(onnx::ModelProto& model) {
  std::vector<onnx::TensorProto*> tensors;
  collect_tensors(model, tensors);
  return tensors;
}

std::vector<Piece> serialize_around_weights(
    onnx::ModelProto& model, const std::unordered_map<const onnx::TensorProto*, std::size_t>& sizes) {
  return pieces_of(model, sizes);
}

std::vector<std::string> newer_field(const google::protobuf::Message& message, int number) {
  const auto& reflection = *message.GetReflection();
  std::vector<std::string> values;
  if (const auto* field = message.GetDescriptor()->FindFieldByNumber(number)) {
    if (!field->is_repeated()) return {reflection.GetString(message, field)};
    for (int index = 0; index < reflection.FieldSize(message, field); ++index) {
      values.push_back(reflection.GetRepeatedMessage(message, field, index).SerializeAsString());
    }
  }
  const auto& unknown = reflection.GetUnknownFields(message);
  for (int index = 0; index < unknown.field_count(); ++index) {
    const auto& field = unknown.field(index);
    if (field.number() == number && field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      values.emplace_back(field.length_delimited());
    }
  }
  return values;
}

std::optional<std::string> metadata_of(const google::protobuf::Message& message, int number,
                                       std::string_view key) {
  for (const std::string& bytes : newer_field(message, number)) {
    onnx::StringStringEntryProto entry;
    if (entry.ParseFromString(bytes) && entry.key() == key) return entry.value();
  }
  return std::nullopt;
}

void add_metadata(google::protobuf::Message& message, int number, const std::string& key,
                  const std::string& value) {
  onnx::StringStringEntryProto entry;
  entry.set_key(key);
  entry.set_value(value);
  message.GetReflection()->MutableUnknownFields(&message)->AddLengthDelimited(number,
                                                                              entry.SerializeAsString());
}

}  // namespace troupe::graph::importer
