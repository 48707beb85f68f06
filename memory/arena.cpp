#include "memory/arena.h"

namespace troupe::memory {

Buffer Arena::allocate(const Footprint& footprint) {
  Buffer buffer;
  buffer.charge_ = accountant_->charge(footprint);
  buffer.memory_ = backend_->allocate(footprint.total());
  return buffer;
}

Buffer Arena::adopt(const Footprint& footprint, Allocation memory) {
  Buffer buffer;
  buffer.charge_ = accountant_->charge(footprint);
  buffer.memory_ = std::move(memory);
  return buffer;
}

}  // namespace troupe::memory
