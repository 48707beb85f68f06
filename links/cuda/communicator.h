#pragma once

#include <nccl.h>

#include <span>

#include "memory/cuda/gpu_stream.h"

namespace troupe::links::cuda {

/// One rank's NCCL communicator, on the current device. It is non-blocking, as only then can it be aborted
/// safely: NCCL finishes each call on a thread of its own, and takes no other until `ready` says so.
class Communicator : Immovable {
 public:
  struct Transfer {
    enum class Direction { send, receive };

    Direction direction = Direction::send;
    int peer = 0;
    std::span<std::byte> bytes;
  };

  /// What the ranks of one communicator meet by.
  static ncclUniqueId make_id();

  /// Starts to join. Destroying a communicator that has not left aborts it, which ends its transfers.
  Communicator(const ncclUniqueId& id, int rank, int rank_count);

  /// Whether the last call has taken effect. Throws if it, or a transfer, has failed.
  bool ready();

  /// Starts to put the transfers on the stream as one group. They are there once it is `ready` again.
  void enqueue(std::span<const Transfer> transfers, memory::Stream& stream);

  /// Leaves in good order. Called until it returns true, and then no more.
  bool leave();

 private:
  memory::cuda::Owned<ncclComm_t, ncclCommAbort> handle_;
  bool leaving_ = false;
};

}  // namespace troupe::links::cuda
