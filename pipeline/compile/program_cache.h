#pragma once

#include <list>

#include "io/stored_tensor.h"
#include "pipeline/compile/layout/program.h"

namespace troupe::pipeline {

/// As much of some inputs as compiling looks at.
struct InputSignature {
  io::TensorTypes types;
  Tensors values;  ///< Of those that may decide a shape.

  bool matches(const io::StoredTensors& inputs) const;

  /// Reading one that has no value throws Refusal.
  io::StoredTensors stand_ins() const;
};

Bytes host_bytes_of(std::span<const SharedProgram> programs);

/// Whose rows some inputs hold. Those of several stay one micro-batch, however one request would be split.
enum class Requests : std::uint8_t { one, joined };

/// What a job has compiled under one plan, by the inputs that it is for. It is bounded by the host's memory.
template <class Compiled>
class ProgramCache {
 public:
  struct Entry {
    InputSignature signature;
    std::shared_ptr<const Compiled> compiled;
    Bytes size;
    Requests requests = Requests::one;
  };

  /// The latest used first.
  const std::list<Entry>& entries() const { return entries_; }

  /// Counts as a use. It gives null if there is none.
  std::shared_ptr<const Compiled> find(const io::StoredTensors& inputs, Requests requests = Requests::one) {
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.requests == requests && entry.signature.matches(inputs);
    });
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->compiled;
  }

  /// Returns whether all the others have stayed. Otherwise it leaves room for many more, since the workers
  /// pause whenever they drop a program.
  bool insert(Entry entry) {
    size_ += entries_.emplace_front(std::move(entry)).size;
    if (size_ <= size_max) return true;
    while (entries_.size() > 1 && size_ * 4 > size_max * 3) evict();
    return false;
  }

  /// Drops the one that was used longest ago.
  void evict() {
    size_ -= entries_.back().size;
    entries_.pop_back();
  }

 private:
  static constexpr Bytes size_max = 256_MiB;

  std::list<Entry> entries_;
  Bytes size_;
};

}  // namespace troupe::pipeline
