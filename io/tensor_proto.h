#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "io/stored_tensor.h"

namespace onnx {
class TensorProto;
}

namespace troupe::io {

/// The element type for a TensorProto::DataType, if troupe has it.
std::optional<ElementType> element_type_from_onnx(std::int32_t data_type);
std::int32_t onnx_data_type(ElementType element);

/// For messages: "float32", "string", "float8e4m3fn".
std::string onnx_data_type_name(std::int32_t data_type);

/// Throws Refusal, naming the tensor, for an unsupported element type or an impossible shape.
TensorType type_of(const onnx::TensorProto& proto);

/// Copies the elements out of whichever field holds them. Throws Refusal if they are not as many as the shape
/// says, or lie in external data, which only the owner of the model's folder can resolve.
Tensor decode(const onnx::TensorProto& proto);

/// Opens a file that holds one serialised TensorProto.
StoredTensor open_tensor_proto(const std::filesystem::path& path);

}  // namespace troupe::io
