#pragma once

#include "links/link.h"

namespace troupe::links {

/// Between two host devices, in one process or in two. A send has two halves, for a swap to receive between.
class HostLink : public Link {
 public:
  /// It does not hold the stream, so the pieces may still be read until `finish_send` lets the stream go on.
  virtual void start_send(memory::Stream& stream, const Message& message) = 0;
  virtual void finish_send(memory::Stream& stream) = 0;

  bool send(memory::Stream& stream, const Message& message) final {
    start_send(stream, message);
    finish_send(stream);
    return true;
  }
};

}  // namespace troupe::links
