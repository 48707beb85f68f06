#include "io/stored_tensor.h"

#include <utility>

#include "base/copy_bytes.h"
#include "base/errors.h"

namespace troupe::io {
namespace {

struct TensorSource {
  Tensor tensor;
  bool is_kept = false;

  void operator()(std::size_t offset, std::span<std::byte> part) const {
    const std::span<const std::byte> bytes = tensor.bytes();
    ensure(offset <= bytes.size() && part.size() <= bytes.size() - offset, "a part lies in its tensor");
    copy_bytes(bytes.subspan(offset, part.size()), part);
  }
};

}  // namespace

StoredTensor stored(Tensor tensor) { return {tensor.type(), TensorSource{std::move(tensor)}}; }

StoredTensor kept(Tensor tensor) {
  return {tensor.type(), TensorSource{std::move(tensor), /*is_kept=*/true}};
}

const Tensor* find_kept(const StoredTensor& tensor) {
  const auto* source = tensor.read.target<TensorSource>();
  return source != nullptr && source->is_kept && source->tensor.type() == tensor.type ? &source->tensor
                                                                                      : nullptr;
}

memory::ByteSink sink_into(Tensor tensor) {
  return [tensor = std::move(tensor)](std::size_t offset, std::span<const std::byte> part) {
    copy_bytes(part, tensor.bytes().subspan(offset));
  };
}

Tensor host_copy(const Tensor& tensor) {
  Tensor copy{tensor.type()};
  tensor.copy_to(copy);
  return copy;
}

Tensor load(const StoredTensor& tensor) {
  Tensor whole{tensor.type};
  tensor.read(0, whole.bytes());
  return whole;
}

Tensor load_rows(const StoredTensor& tensor, std::int64_t first, std::int64_t count) {
  TensorType type = tensor.type;
  if (type.shape.empty() || first < 0 || count < 0 || count > type.shape[0] - first) {
    refuse("{} is {}, so it does not have {} rows from row {}", tensor.origin, to_string(type), count, first);
  }
  type.shape[0] = first;
  const Bytes offset = type.bytes();
  type.shape[0] = count;
  Tensor rows{std::move(type)};
  tensor.read(offset.count(), rows.bytes());
  return rows;
}

Tensor view(const StoredTensor& tensor) {
  const Tensor* whole = find_kept(tensor);
  return whole != nullptr ? *whole : load(tensor);
}

Tensor view_rows(const StoredTensor& tensor, std::int64_t first, std::int64_t count) {
  const Tensor* whole = find_kept(tensor);
  return whole != nullptr ? whole->rows(first, count) : load_rows(tensor, first, count);
}

}  // namespace troupe::io
