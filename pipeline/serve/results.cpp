#include "pipeline/serve/results.h"

#include "base/copy_bytes.h"
#include "base/errors.h"
#include "base/text.h"
#include "model/composed_model.h"

namespace troupe::pipeline {

OutputSinks Results::open(const io::TensorTypes& types) {
  for (const auto& [name, buffer] : buffers_) {
    const auto found = types.find(name);
    if (found == types.end()) refuse("a buffer is given for {}, which is not an output", quote(name));
    if (found->second != buffer.type()) {
      refuse("the output {} is {}, but its buffer is {}", quote(name), to_string(found->second),
             to_string(buffer.type()));
    }
    outputs_[name] = buffer;
  }
  OutputSinks sinks;
  for (const auto& [name, type] : types) {
    sinks[name] = [&tensor = outputs_.try_emplace(name, type).first->second](
                      std::size_t offset, std::span<const std::byte> part) {
      // It comes through the host, so `finish` takes it on to its buffer.
      if (tensor.device().kind != DeviceKind::host) tensor = Tensor{tensor.type()};
      copy_bytes(part, tensor.bytes().subspan(offset));
    };
  }
  return sinks;
}

void Results::deliver(std::exception_ptr error, const Pipeline::Callback& callback) {
  Tensors finished;
  try {
    if (!error) finished = finish();
  } catch (...) {
    error = std::current_exception();
  }
  buffers_.clear();
  outputs_.clear();
  callback(std::move(error), std::move(finished));
}

Tensors Results::finish() {
  Tensors finished;
  for (auto [name, tensor] : outputs_) {
    if (name.starts_with(modeling::row_count_prefix)) continue;
    if (const auto buffer = buffers_.find(name);
        buffer != buffers_.end() && buffer->second.device().kind != tensor.device().kind) {
      std::exchange(tensor, buffer->second).copy_to(buffer->second);
    }
    if (const auto count = outputs_.find(std::string{modeling::row_count_prefix} + name);
        count != outputs_.end()) {
      const std::int64_t rows = count->second.values<std::int64_t>().front();
      if (rows < 0 || rows > tensor.shape()[0]) {
        fail("a stage counted {} rows of {}, whose bound is {}", rows, quote(name), tensor.shape()[0]);
      }
      tensor = tensor.rows(0, rows);
    }
    finished.emplace(name, std::move(tensor));
  }
  return finished;
}

}  // namespace troupe::pipeline
