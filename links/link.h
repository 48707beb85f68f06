#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "memory/backend.h"

namespace troupe::links {

/// One end's view of a transfer. Both ends list pieces of the same sizes, none of them empty.
struct Message {
  using Sink = std::function<void(std::size_t piece, std::span<const std::byte> bytes)>;

  std::vector<std::span<std::byte>> pieces;

  /// A receiver on the host may take each piece where it lies, in place of a copy. Its own `pieces` are then
  /// only counted. The bytes may be unaligned, and it must not throw.
  Sink sink;
  Bytes sink_size;  ///< How much it is to take.

  /// At a GPU's end of a link with the host: more pieces, whose other side is in that GPU's memory too. They
  /// are copied there, and the host's end knows nothing of them.
  std::vector<std::span<std::byte>> resident_sources;
  std::vector<std::span<std::byte>> resident_targets;
};

/// Carries messages one way between two devices, first in, first out. A send may hold its stream until the
/// matching receive has run, so all devices must issue their transfers in one global order.
///
/// Each end is called by the thread that drives its device, and never waits. A GPU's end returns false while
/// it cannot enqueue the message yet, and is then called again with the same one; a host's end always can.
class Link : Immovable {
 public:
  virtual ~Link() = default;

  virtual bool send(memory::Stream& stream, const Message& message) = 0;
  virtual bool receive(memory::Stream& stream, const Message& message) = 0;

  /// Makes room for messages whose pieces add up to this size, and never shrinks it. Called by the thread of
  /// a GPU's end, with no transfer in flight.
  virtual void reserve(memory::Backend& /*gpu*/, Bytes /*message*/) {}

  /// Frees what `reserve` took. Called by the same thread, once both ends' streams are done with the link.
  virtual void release() {}

  /// Lets go of the host streams that wait on this link, now and later: their transfers end without an error,
  /// and may not have moved anything. Any thread may call it.
  virtual void abort() {}
};

/// Sends to another host device and receives from it at the same time, if it does the same.
void swap_between_hosts(memory::Stream& stream, Link& out, const Message& sent, Link& back,
                        const Message& received);

/// Between two host devices: the receiver copies straight from the sender's memory.
std::unique_ptr<Link> make_host_link();

/// Between two stages on one stream: a send, then at once its receive, make one device copy.
std::unique_ptr<Link> make_local_link();

/// Between a host device and a GPU, through pinned memory for two messages. The GPU's stream must be polled
/// for them to move on.
std::unique_ptr<Link> make_upload_link();
std::unique_ptr<Link> make_download_link();

}  // namespace troupe::links
