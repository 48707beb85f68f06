#include "links/exchange.h"

#include <algorithm>
#include <utility>

#include "base/copy_bytes.h"
#include "base/errors.h"

namespace troupe::links {
namespace {

constexpr int topic_count = static_cast<int>(Exchange::Topic::control) + 1;
constexpr std::size_t stream_part_max = std::size_t{4} << 20U;

/// Tells whether some of a progress thread's transfers were all delivered, once it has let go of the last.
class Tally {
 public:
  ProgressThread::Done expect() const {
    return [pending = pending_](bool delivered) {
      pending->all_delivered = pending->all_delivered && delivered;
    };
  }

  std::future<bool> outcome() { return std::exchange(pending_, nullptr)->promise.get_future(); }

 private:
  struct Pending {
    ~Pending() { promise.set_value(all_delivered); }

    std::promise<bool> promise;
    bool all_delivered = true;
  };

  std::shared_ptr<Pending> pending_ = std::make_shared<Pending>();
};

}  // namespace

Exchange::Exchange(std::shared_ptr<ProgressThread> progress_thread)
    : progress_thread_(std::move(progress_thread)),
      first_tag_(progress_thread_->reserve_tags(topic_count)),
      backlogs_(progress_thread_->topology().count()) {}

bool Exchange::send(Channel channel, std::span<const std::span<std::byte>> pieces) const {
  return start_send(channel, pieces).get();
}

std::future<bool> Exchange::start_send(Channel channel, std::span<const std::span<std::byte>> pieces) const {
  Tally tally;
  for (const std::span<std::byte> piece : pieces) progress_thread_->send(channel, piece, tally.expect());
  return tally.outcome();
}

bool Exchange::receive(Channel channel, const Message& message) const {
  if (message.sink) {
    std::vector<std::byte> bytes;
    for (std::size_t piece = 0; piece < message.pieces.size(); ++piece) {
      if (!receive_unknown(channel, bytes).get()) return false;
      message.sink(piece, bytes);
    }
    return true;
  }
  Tally tally;
  bool sizes_agree = true;
  for (const std::span<std::byte> piece : message.pieces) {
    const auto room = [&sizes_agree, piece](std::size_t size) {
      sizes_agree = sizes_agree && size == piece.size();
      return sizes_agree ? piece.data() : nullptr;
    };
    progress_thread_->receive(channel, room, tally.expect());
  }
  const bool delivered = tally.outcome().get();
  ensure(sizes_agree, "both ends of a link list pieces of the same sizes");
  return delivered;
}

std::future<bool> Exchange::receive_unknown(Channel channel, std::vector<std::byte>& bytes) const {
  Tally tally;
  progress_thread_->receive(
      channel, [&](std::size_t size) { return bytes.resize(size), bytes.data(); }, tally.expect());
  return tally.outcome();
}

void Exchange::write(int peer, std::span<const std::byte> bytes) const {
  Tally tally;
  for (std::size_t sent = 0; sent < bytes.size(); sent += stream_part_max) {
    progress_thread_->send(channel(peer, Topic::bulk),
                           bytes.subspan(sent, std::min(stream_part_max, bytes.size() - sent)),
                           tally.expect());
  }
  if (!await(tally.outcome(), peer)) lose_device("the way to rank {} is closed", peer);
}

void Exchange::read(int peer, std::span<std::byte> bytes) {
  for (Backlog& backlog = backlogs_[peer]; !bytes.empty();) {
    if (backlog.bytes.empty() && !await(receive_unknown(channel(peer, Topic::bulk), backlog.bytes), peer))
      lose_device("the way from rank {} is closed", peer);
    const std::span unread = std::span{backlog.bytes}.subspan(backlog.read_count);
    const std::size_t count = std::min(unread.size(), bytes.size());
    copy_bytes(unread.first(count), bytes);
    bytes = bytes.subspan(count);
    backlog.read_count += count;
    if (count == unread.size()) backlog = {};
  }
}

void Exchange::set_patience(std::chrono::duration<double> patience,
                            std::function<void(const std::exception_ptr&)> alarm) {
  patience_ = std::min<std::chrono::duration<double>>(patience, std::chrono::years{1});
  alarm_ = std::move(alarm);
}

bool Exchange::await(std::future<bool> outcome, int peer) const {
  if (alarm_ && outcome.wait_for(patience_) == std::future_status::timeout) {
    alarm_(std::make_exception_ptr(DeviceLost{fmt::format(
        "the pipeline has stalled: rank {} has not answered for {:g} s", peer, patience_.count())}));
    progress_thread_->cut_off();
  }
  return outcome.get();
}

void Exchange::close() const {
  for (const Topic topic : {Topic::between_devices, Topic::with_caller, Topic::bulk})
    progress_thread_->close(channel(0, topic).tag);
}

}  // namespace troupe::links
