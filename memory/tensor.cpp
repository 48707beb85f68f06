#include "troupe/tensor.h"

#include <cstring>
#include <ostream>
#include <utility>

#include "base/copy_bytes.h"
#include "base/elements.h"
#include "base/errors.h"
#include "base/half.h"
#include "base/shapes.h"
#include "memory/cuda/gpus.h"
#include "memory/host_backend.h"

namespace troupe {
namespace {

template <class Stored, class Decode = std::identity>
std::string shown_as(const std::byte* element, Decode decode = {}) {
  Stored stored;
  std::memcpy(&stored, element, sizeof stored);
  return fmt::format("{}", decode(stored));
}

std::string show_element(ElementType type, const std::byte* element) {
  switch (type) {
    using enum ElementType;
    case float32: return shown_as<float>(element);
    case float16: return shown_as<std::uint16_t>(element, from_float16);
    case bfloat16: return shown_as<std::uint16_t>(element, from_bfloat16);
    case float64: return shown_as<double>(element);
    case int8: return shown_as<std::int8_t>(element);
    case int16: return shown_as<std::int16_t>(element);
    case int32: return shown_as<std::int32_t>(element);
    case int64: return shown_as<std::int64_t>(element);
    case uint8: return shown_as<std::uint8_t>(element);
    case uint16: return shown_as<std::uint16_t>(element);
    case uint32: return shown_as<std::uint32_t>(element);
    case uint64: return shown_as<std::uint64_t>(element);
    case boolean: return shown_as<bool>(element);
  }
  broken("every element type is listed");
}

}  // namespace

Tensor::Tensor(TensorType type)
    : type_(std::move(type)), data_(memory::HostBackend::allocate_host(type_.bytes())) {}

Tensor::Tensor(TensorType type, std::shared_ptr<void> data, const Device& device, void* stream)
    : type_(std::move(type)), data_(std::move(data)), device_{device.kind, device.ordinal}, stream_(stream) {
  if (!data_ && type_.bytes() != Bytes{}) refuse("a {} tensor cannot wrap a null pointer", to_string(type_));
}

Tensor Tensor::borrow(TensorType type, void* data, const Device& device, void* stream) {
  return {std::move(type), {std::shared_ptr<void>{}, data}, device, stream};
}

Tensor Tensor::rows(std::int64_t first, std::int64_t count) const {
  if (shape().empty() || first < 0 || count < 0 || count > shape()[0] - first) {
    refuse("a {} tensor does not have {} rows from row {}", to_string(type_), count, first);
  }
  TensorType part = type_;
  part.shape[0] = first;
  std::byte* start = bytes().data() + part.bytes().count();
  part.shape[0] = count;
  return {std::move(part), {data_, start}, device_, stream_};
}

void Tensor::copy_to(const Tensor& destination) const {
  if (destination.type_ != type_) {
    refuse("a {} tensor cannot be copied to a {} one", to_string(type_), to_string(destination.type_));
  }
  const auto copy_after = [&](const Tensor& on_gpu, std::size_t count) {
    memory::cuda::copy_after(on_gpu.device_.ordinal, on_gpu.stream_, destination.data_.get(), data_.get(),
                             count);
  };
  if (device_.kind == DeviceKind::cuda) {
    if (destination.device_.kind == DeviceKind::cuda) copy_after(destination, 0);
    copy_after(*this, bytes().size());
  } else if (destination.device_.kind == DeviceKind::cuda) {
    copy_after(destination, bytes().size());
  } else {
    copy_bytes(bytes(), destination.bytes());
  }
}

Tensor Tensor::to_host() const {
  if (device_.kind == DeviceKind::host) return *this;
  Tensor copy{type_};
  copy_to(copy);
  return copy;
}

void Tensor::require_element(ElementType element) const {
  if (element != type_.element) refuse("the tensor is {}, not {}", to_string(type_), to_string(element));
}

void Tensor::require_count(std::size_t count) const {
  if (std::cmp_not_equal(count, element_count(shape()))) {
    refuse("a {} tensor cannot hold {} values", to_string(type_), count);
  }
}

std::string to_string(const Tensor& tensor) {
  constexpr std::int64_t shown_max = 8;
  std::string text = fmt::format("{} on {}", to_string(tensor.type()), to_string(tensor.device()));
  if (tensor.device().kind != DeviceKind::host) return text;
  const std::int64_t count = element_count(tensor.shape());
  text += " {";
  for (std::int64_t index = 0; index < std::min(count, shown_max); ++index) {
    if (index > 0) text += ", ";
    text += show_element(tensor.element(), &tensor.bytes()[index * byte_width(tensor.element())]);
  }
  return text + (count > shown_max ? ", ...}" : "}");
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) { return stream << to_string(tensor); }

}  // namespace troupe
