#include "io/tensor_proto.h"

#include <onnx/onnx_pb.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/elements.h"
#include "base/errors.h"
#include "base/text.h"
#include "io/sources.h"

namespace troupe::io {
namespace {

using onnx::TensorProto;

/// In the order of ElementType.
constexpr std::array onnx_data_types{TensorProto::FLOAT,  TensorProto::FLOAT16, TensorProto::BFLOAT16,
                                     TensorProto::DOUBLE, TensorProto::INT8,    TensorProto::INT16,
                                     TensorProto::INT32,  TensorProto::INT64,   TensorProto::UINT8,
                                     TensorProto::UINT16, TensorProto::UINT32,  TensorProto::UINT64,
                                     TensorProto::BOOL};

std::string origin_of(const TensorProto& proto) {
  return proto.name().empty() ? "an unnamed tensor" : "the tensor " + quote(proto.name());
}

TensorType declared_type(const TensorProto& proto, std::string_view origin) {
  const std::optional<ElementType> element = element_type_from_onnx(proto.data_type());
  if (!element)
    refuse("{} has the element type {}, which is not supported", origin,
           onnx_data_type_name(proto.data_type()));
  TensorType type{*element, {proto.dims().begin(), proto.dims().end()}};
  try {
    type.bytes();
  } catch (const Refusal& refusal) {
    refuse("{}: {}", origin, refusal.what());
  }
  return type;
}

/// The type of a tensor that holds all of its elements itself.
TensorType embedded_type(const TensorProto& proto, std::string_view origin) {
  if (proto.data_location() == TensorProto::EXTERNAL) refuse("{} keeps its elements in another file", origin);
  if (proto.has_segment()) refuse("{} is one segment of a tensor, which is not supported", origin);
  return declared_type(proto, origin);
}

void check_raw_size(const TensorType& type, std::size_t size, std::string_view origin) {
  if (size != type.bytes().count()) {
    refuse("{} is {}, which takes {} bytes, but it has {}", origin, to_string(type), type.bytes().count(),
           size);
  }
}

/// A field may be wider than the elements, which are then the low bytes of its values.
template <class Field>
Tensor from_field(const TensorType& type, const Field& field, std::string_view origin) {
  const std::size_t width = byte_width(type.element);
  if (field.size() * width != type.bytes().count()) {
    refuse("{} is {}, but has {}", origin, to_string(type), counted(field.size(), "value"));
  }
  Tensor tensor{type};
  std::byte* element = tensor.bytes().data();
  for (auto value : field) {
    if (type.element == ElementType::boolean) value = value != 0;
    std::memcpy(element, &value, width);
    element += width;
  }
  return tensor;
}

Tensor from_typed_field(const TensorProto& proto, const TensorType& type, std::string_view origin) {
  switch (type.element) {
    case ElementType::float32: return from_field(type, proto.float_data(), origin);
    case ElementType::float64: return from_field(type, proto.double_data(), origin);
    case ElementType::int64: return from_field(type, proto.int64_data(), origin);
    case ElementType::uint32:
    case ElementType::uint64: return from_field(type, proto.uint64_data(), origin);
    default: return from_field(type, proto.int32_data(), origin);
  }
}

StoredTensor stored_as(std::shared_ptr<const TensorProto> proto, const std::string& origin) {
  const TensorType type = embedded_type(*proto, origin);
  if (proto->raw_data().empty()) return {type, stored(from_typed_field(*proto, type, origin)).read, origin};
  check_raw_size(type, proto->raw_data().size(), origin);
  // The wrapping Tensor is only ever read.
  auto* raw = reinterpret_cast<std::byte*>(const_cast<char*>(proto->raw_data().data()));
  return with_clean_booleans({type, stored(Tensor{type, {std::move(proto), raw}}).read, origin});
}

/// Where the raw_data field lies in a serialised TensorProto.
struct RawField {
  std::size_t tag = 0;
  std::size_t begin = 0;
  std::size_t end = 0;
};

/// Walks the fields without reading their contents. It stops at anything unusual, and leaves that to
/// protobuf.
std::optional<RawField> find_raw_field(const InputFile& file) {
  constexpr std::uint32_t varint = 0;
  constexpr std::uint32_t length_delimited = 2;
  constexpr int fields_max = 1000;
  std::size_t position = 0;
  for (int field = 0; field < fields_max && position < file.size(); ++field) {
    const std::string start = file.read_string(position, std::min<std::size_t>(16, file.size() - position));
    google::protobuf::io::CodedInputStream input{reinterpret_cast<const std::uint8_t*>(start.data()),
                                                 static_cast<int>(start.size())};
    const std::uint32_t tag = input.ReadTag();
    const std::uint32_t wire_type = tag & 7U;
    std::uint64_t number = 0;
    if (tag == 0 || (wire_type != varint && wire_type != length_delimited) || !input.ReadVarint64(&number))
      break;
    const std::size_t begin = position + input.CurrentPosition();
    const std::size_t length = wire_type == varint ? 0 : number;
    if (length > file.size() - begin) break;
    if (tag >> 3U == TensorProto::kRawDataFieldNumber && length > 0)
      return RawField{position, begin, begin + length};
    position = begin + length;
  }
  return std::nullopt;
}

}  // namespace

std::optional<ElementType> element_type_from_onnx(std::int32_t data_type) {
  const auto found = std::find(onnx_data_types.begin(), onnx_data_types.end(), data_type);
  if (found == onnx_data_types.end()) return std::nullopt;
  return static_cast<ElementType>(found - onnx_data_types.begin());
}

std::int32_t onnx_data_type(ElementType element) {
  return onnx_data_types.at(static_cast<std::size_t>(element));
}

std::string onnx_data_type_name(std::int32_t data_type) {
  if (const auto element = element_type_from_onnx(data_type)) return to_string(*element);
  // The installed ONNX may be older than these.
  constexpr std::array later{"float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4",
                             "int4",         "float4e2m1",     "float8e8m0", "uint2",          "int2"};
  constexpr std::int32_t first_later = 17;
  if (data_type >= first_later && data_type < first_later + std::ssize(later))
    return later.at(data_type - first_later);
  if (!TensorProto::DataType_IsValid(data_type)) return fmt::format("number {}", data_type);
  return lower_case(TensorProto::DataType_Name(static_cast<TensorProto::DataType>(data_type)));
}

TensorType type_of(const TensorProto& proto) { return declared_type(proto, origin_of(proto)); }

Tensor decode(const TensorProto& proto) {
  const std::shared_ptr<const TensorProto> borrowed{std::shared_ptr<void>{}, &proto};
  return load(stored_as(borrowed, origin_of(proto)));
}

StoredTensor open_tensor_proto(const std::filesystem::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  const std::string origin = quote(path.string());
  const std::optional<RawField> raw = find_raw_field(*file);
  const RawField skipped = raw.value_or(RawField{});
  const auto proto = std::make_shared<TensorProto>();
  if (file->size() - (skipped.end - skipped.tag) > INT32_MAX ||
      !proto->ParseFromString(file->read_string(0, skipped.tag) +
                              file->read_string(skipped.end, file->size() - skipped.end)) ||
      proto->data_type() == TensorProto::UNDEFINED) {
    refuse("{} is truncated, or is not an ONNX TensorProto", origin);
  }
  if (!raw || !proto->raw_data().empty()) return stored_as(proto, origin);
  const TensorType type = embedded_type(*proto, origin);
  check_raw_size(type, raw->end - raw->begin, origin);
  return with_clean_booleans({type, file_source(file, raw->begin), origin});
}

}  // namespace troupe::io
