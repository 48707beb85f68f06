#pragma once

#include <cstddef>
#include <span>

#include "memory/accountant.h"
#include "memory/backend.h"

namespace troupe::memory {

/// Device memory, charged to an accountant for as long as it is held. A default or moved-from one is empty.
class Buffer {
 public:
  Buffer() = default;

  std::byte* data() const { return memory_.get(); }
  Bytes size() const { return memory_ ? charge_.get_deleter().amount.total() : Bytes{}; }
  std::span<std::byte> bytes() const { return {data(), size().count()}; }

  /// Ends the charge, and gives up the memory with its contents.
  Allocation release() && {
    charge_.reset();
    return std::move(memory_);
  }

 private:
  friend class Arena;

  Accountant::Charge charge_;
  Allocation memory_;
};

/// Hands out a device's memory, within an accountant's capacity. Both outlive the buffers.
class Arena {
 public:
  Arena(Backend& backend, Accountant& accountant) : backend_(&backend), accountant_(&accountant) {}

  /// One aligned buffer of the footprint's total, with undefined contents. Throws Refusal if it does not fit.
  Buffer allocate(const Footprint& footprint);

  /// Likewise, with memory of that size that is on the device already.
  Buffer adopt(const Footprint& footprint, Allocation memory);

 private:
  Backend* backend_;
  Accountant* accountant_;
};

}  // namespace troupe::memory
