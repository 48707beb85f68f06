#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "memory/backend.h"
#include "troupe/tensor.h"

namespace troupe::io {

/// A tensor that stays where it lies until a part of it is wanted.
struct StoredTensor {
  TensorType type;

  /// Gives dense, row-major bytes in native order, whatever the file holds. Any thread may read any part.
  /// It keeps its file open, and throws Refusal if the contents turn out to be damaged.
  memory::ByteSource read;

  /// For messages: `"labels" in "train.npz"`.
  std::string origin = "a tensor";
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;
using TensorTypes = std::map<std::string, TensorType, std::less<>>;

/// Shares the tensor's elements.
StoredTensor stored(Tensor tensor);

/// The same, for a tensor that nobody changes or frees any more, so that views of it need no copy.
StoredTensor kept(Tensor tensor);

/// Null unless it was made by `kept`.
const Tensor* find_kept(const StoredTensor& tensor);

Tensor load(const StoredTensor& tensor);

/// Fills a tensor on the host.
memory::ByteSink sink_into(Tensor tensor);

/// One that the tensor's owner can no longer change.
Tensor host_copy(const Tensor& tensor);

/// `count` entries of axis 0. Throws Refusal if there are not that many.
Tensor load_rows(const StoredTensor& tensor, std::int64_t first, std::int64_t count);

/// As `load` and `load_rows`, but only to be read.
Tensor view(const StoredTensor& tensor);
Tensor view_rows(const StoredTensor& tensor, std::int64_t first, std::int64_t count);

}  // namespace troupe::io
