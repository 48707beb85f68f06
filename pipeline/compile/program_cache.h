#pragma once

#include <list>

#include "io/stored_tensor.h"

namespace troupe::pipeline {

/// As much of some inputs as compiling looks at.
struct InputSignature {
  io::TensorTypes types;
  Tensors values;  ///< Of those that may decide a shape.

  bool matches(const io::StoredTensors& inputs) const;

  /// Reading one that has no value throws Refusal.
  io::StoredTensors stand_ins() const;
};

/// What a job has compiled under one plan, by the inputs that it is for.
template <class Compiled>
class ProgramCache {
 public:
  struct Entry {
    InputSignature signature;
    std::shared_ptr<const Compiled> compiled;
  };

  /// The latest used first.
  const std::list<Entry>& entries() const { return entries_; }

  /// Counts as a use. It gives null if there is none.
  std::shared_ptr<const Compiled> find(const io::StoredTensors& inputs) {
    const auto found =
        std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.signature.matches(inputs); });
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->compiled;
  }

  void insert(Entry entry) {
    entries_.push_front(std::move(entry));
    if (entries_.size() > size_max) evict();
  }

  /// Drops the one that was used longest ago.
  void evict() { entries_.pop_back(); }

 private:
  static constexpr std::size_t size_max = 32;

  std::list<Entry> entries_;
};

}  // namespace troupe::pipeline
