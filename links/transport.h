#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "base/immovable.h"

namespace troupe::links {

/// The processes of a job, as one of them sees them.
struct Topology {
  int rank = 0;
  std::vector<int> machines;  ///< By rank: a number that the ranks of one machine share.

  int count() const { return static_cast<int>(machines.size()); }
};

struct Channel {
  int peer = 0;
  int tag = 0;

  friend auto operator<=>(const Channel&, const Channel&) = default;
};

/// The little of MPI that troupe needs. The thread that made it makes every call, and only `leave` waits.
class Transport : Immovable {
 public:
  /// Names a send or a receive until it has finished.
  using Ticket = std::uint64_t;

  /// A message that waits to be received, and perhaps keeps its sender waiting.
  struct Arrival {
    Channel channel;
    std::size_t size = 0;
    std::function<void(std::byte* room, Ticket)> receive;
  };

  virtual ~Transport() = default;

  virtual Topology topology() const = 0;
  virtual void send(Channel channel, std::span<const std::byte> bytes, Ticket ticket) = 0;

  /// A peer's messages arrive in the order in which it sent them, whatever their tags.
  virtual std::optional<Arrival> probe() = 0;

  /// Moves the transfers on, and gives those that have just finished.
  virtual std::vector<Ticket> progress() = 0;

  /// Ends in good order, together with the others. Without it, the launcher takes the process for failed.
  virtual void leave() = 0;
};

}  // namespace troupe::links
