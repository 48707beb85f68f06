#pragma once

#include <future>

#include "links/pieces.h"
#include "links/progress_thread.h"

namespace troupe::links {

/// One pipeline's channels to the other ranks. Its calls wait, and one thread at a time uses each direction
/// of a channel.
class Exchange : Immovable {
 public:
  /// Rank 0 has a device and the caller, so two links may lead from one rank to another.
  enum class Topic : std::uint8_t { between_devices, with_caller, bulk, control };

  /// All ranks make theirs in the same order.
  explicit Exchange(std::shared_ptr<ProgressThread> progress_thread);
  ~Exchange() { close(); }

  ProgressThread& progress_thread() const { return *progress_thread_; }
  int rank() const { return progress_thread_->topology().rank; }
  Channel channel(int peer, Topic topic) const { return {peer, first_tag_ + static_cast<int>(topic)}; }

  /// These go straight from and to the pieces, which lie in host memory. They return false if the exchange
  /// is closed or the peer has left.
  bool send(Channel channel, std::span<const std::span<std::byte>> pieces) const;
  bool receive(Channel channel, const Message& message) const;

  /// A `send` that does not wait.
  std::future<bool> start_send(Channel channel, std::span<const std::span<std::byte>> pieces) const;

  /// A stream of bytes, which the two ends may divide differently. They throw where those return false.
  void write(int peer, std::span<const std::byte> bytes) const;
  void read(int peer, std::span<std::byte> bytes);

  /// Bounds `write`, `read` and `await`, whose threads nothing else watches. If a peer takes longer, `alarm`
  /// gets the error, and this rank is cut off from all others.
  void set_patience(std::chrono::duration<double> patience,
                    std::function<void(const std::exception_ptr&)> alarm);

  /// Waits for something that depends on a peer, and that ends when this rank is cut off.
  bool await(std::future<bool> outcome, int peer) const;

  /// Ends every wait, now and later, as soon as the peers have closed theirs too. Control messages still
  /// pass.
  void close() const;

 private:
  struct Backlog {
    std::vector<std::byte> bytes;
    std::size_t read_count = 0;
  };

  std::future<bool> receive_unknown(Channel channel, std::vector<std::byte>& bytes) const;

  std::shared_ptr<ProgressThread> progress_thread_;
  int first_tag_;
  std::chrono::duration<double> patience_{};
  std::function<void(const std::exception_ptr&)> alarm_;
  std::vector<Backlog> backlogs_;  ///< Of each peer's stream.
};

/// This rank's end of a link to another. A GPU's end goes through pinned memory, since MPI's own use of CUDA
/// can deadlock with NCCL.
std::unique_ptr<Link> make_remote_link(std::shared_ptr<Exchange> exchange, Channel channel);
std::unique_ptr<Link> make_remote_upload_link(std::shared_ptr<Exchange> exchange, Channel channel);
std::unique_ptr<Link> make_remote_download_link(std::shared_ptr<Exchange> exchange, Channel channel);

}  // namespace troupe::links
