#pragma once

#include <memory>

#include "base/immovable.h"
#include "memory/footprint.h"

namespace troupe::memory {

/// Keeps one entry of the device list within its capacity. One thread uses it, and it outlives its charges.
class Accountant : Immovable {
  struct Refund {
    Footprint amount;
    void operator()(Accountant* accountant) const { accountant->current_ -= amount; }
  };

 public:
  /// Counts against the capacity until it is destroyed or reset.
  using Charge = std::unique_ptr<Accountant, Refund>;

  explicit Accountant(Bytes capacity) : capacity_(capacity) {}

  /// Throws Refusal, and charges nothing, if that would exceed the capacity.
  [[nodiscard]] Charge charge(const Footprint& amount);

  const Footprint& current() const { return current_; }

  /// The footprint at the moment when its total was highest.
  const Footprint& peak() const { return peak_; }

 private:
  Bytes capacity_;
  Footprint current_;
  Footprint peak_;
};

}  // namespace troupe::memory
