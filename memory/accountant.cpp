#include "memory/accountant.h"

#include "base/errors.h"

namespace troupe::memory {

Accountant::Charge Accountant::charge(const Footprint& amount) {
  if (amount.total() > capacity_ - current_.total()) {
    refuse("another {} does not fit a device of {} that holds {}", to_string(amount), to_string(capacity_),
           to_string(current_));
  }
  current_ += amount;
  if (current_.total() > peak_.total()) peak_ = current_;
  return {this, Refund{amount}};
}

}  // namespace troupe::memory
