#pragma once

#include <optional>

#include "io/stored_tensor.h"
#include "troupe/dataset.h"
#include "troupe/generation_options.h"

namespace troupe::pipeline {

/// The rows of `input_ids`, each without the padding that any `attention_mask` marks at its ends.
class PromptFile {
 public:
  /// Throws Refusal for tensors that are missing or have the wrong shapes.
  explicit PromptFile(const Dataset& dataset);

  std::int64_t count() const { return ids_.type.shape[0]; }

  /// Reads a block of rows at a time. A Refusal for a row, from `visit` too, gains the row's number.
  void for_each(const std::function<void(std::int64_t row, std::vector<TokenId> prompt)>& visit) const;

 private:
  io::StoredTensor ids_;
  std::optional<io::StoredTensor> mask_;
};

}  // namespace troupe::pipeline
