#pragma once

#include <memory>
#include <vector>

#include "links/link.h"

namespace troupe::links {
class Exchange;
}

namespace troupe::links::cuda {

/// The NCCL communicators of a pipeline's GPUs, one for each. Calls that name a GPU come from the thread that
/// drives it, and none of them waits for another GPU.
class Clique : Immovable {
 public:
  /// A direction in which messages will travel, between two different GPUs.
  struct Route {
    int from = 0;
    int to = 0;

    friend auto operator<=>(const Route&, const Route&) = default;
  };

  virtual ~Clique() = default;

  /// Joins the others and sends a first message along every route, so that NCCL connects and allocates before
  /// real work. Called until it returns true.
  virtual bool connect(int gpu, memory::Backend& backend, memory::Stream& stream) = 0;

  /// Any thread may call this. The link does not outlive the clique.
  virtual std::unique_ptr<Link> make_link(Route route) = 0;

  /// Sends to a peer and receives from it at the same time, as the peer must too. It takes its place among
  /// the messages of both links, and is called until it returns true.
  virtual bool swap(Route outward, memory::Stream& stream, const Message& sent, const Message& received) = 0;

  /// Throws if the communicator has failed, which a waiting stream would never report.
  virtual void check(int gpu) = 0;

  /// Leaves in good order, once this GPU's transfers have finished. Called until it returns true.
  virtual bool disconnect(int gpu) = 0;

  /// Leaves at once, and ends the transfers that hold this GPU's stream. Harmless if it has left or never
  /// joined.
  virtual void abort(int gpu) noexcept = 0;
};

/// The members are the GPUs that the routes name, by any numbers. With an exchange, those are ranks, and only
/// its own is in this process; connecting then waits for the first of them to send NCCL's id.
std::unique_ptr<Clique> make_clique(const std::vector<Clique::Route>& routes,
                                    const std::shared_ptr<Exchange>& exchange = nullptr);

}  // namespace troupe::links::cuda
