#include "links/cuda/clique.h"

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "base/errors.h"
#include "links/cuda/communicator.h"
#include "links/exchange.h"

namespace troupe::links::cuda {
namespace {

using Transfer = Communicator::Transfer;
using Direction = Transfer::Direction;

/// One GPU's part of a clique. Only the thread that drives that GPU changes it.
struct Member {
  enum class Phase { outside, joining, posting_handshakes, handshaking, connected, gone };

  int rank = 0;
  Phase phase = Phase::outside;
  memory::Allocation handshakes;
  /// Shared with a notification, which an aborted member does not wait for.
  std::shared_ptr<bool> handshakes_done = std::make_shared<bool>(false);
  std::optional<Communicator> communicator;
  bool is_enqueuing = false;  ///< NCCL is still putting a group on the stream.

  /// Called with the same messages until it returns true.
  bool carry(int peer, memory::Stream& stream, const Message& sent, const Message& received) {
    ensure(phase == Phase::connected, "a GPU transfers only while it is connected");
    if (!is_enqueuing) {
      std::vector<Transfer> transfers;
      transfers.reserve(sent.pieces.size() + received.pieces.size());
      for (const std::span<std::byte> piece : sent.pieces)
        transfers.push_back({Direction::send, peer, piece});
      for (const std::span<std::byte> piece : received.pieces)
        transfers.push_back({Direction::receive, peer, piece});
      communicator->enqueue(transfers, stream);
    }
    is_enqueuing = !communicator->ready();
    return !is_enqueuing;
  }
};

class NcclLink final : public Link {
 public:
  NcclLink(Member& sender, Member& receiver) : sender_(sender), receiver_(receiver) {}

  bool send(memory::Stream& stream, const Message& message) override {
    return sender_.carry(receiver_.rank, stream, message, {});
  }

  bool receive(memory::Stream& stream, const Message& message) override {
    return receiver_.carry(sender_.rank, stream, {}, message);
  }

 private:
  Member& sender_;
  Member& receiver_;
};

class NcclClique final : public Clique {
 public:
  NcclClique(const std::vector<Route>& routes, std::shared_ptr<Exchange> exchange)
      : routes_(routes.begin(), routes.end()), exchange_(std::move(exchange)) {
    for (const auto [from, to] : routes_) {
      ensure(from != to, "a route joins two different GPUs");
      members_.try_emplace(from);
      members_.try_emplace(to);
    }
    for (int rank = 0; auto& [gpu, member] : members_) member.rank = rank++;
  }

  bool connect(int gpu, memory::Backend& backend, memory::Stream& stream) override {
    using enum Member::Phase;
    Member& member = member_of(gpu);
    ensure(member.phase != gone, "a GPU that has left does not connect again");
    if (member.phase == outside) {
      member.handshakes = backend.allocate(Bytes{memory::alignment} * routes_.size());
      member.communicator.emplace(id(), member.rank, static_cast<int>(members_.size()));
      member.phase = joining;
    }
    if (!member.communicator->ready()) return false;
    if (member.phase == joining) {
      member.communicator->enqueue(handshakes_of(gpu), stream);
      member.phase = posting_handshakes;
      return false;
    }
    if (member.phase == posting_handshakes) {
      stream.notify([handshakes_done = member.handshakes_done] { *handshakes_done = true; });
      member.phase = handshaking;
    }
    if (member.phase == handshaking) {
      stream.poll();
      if (!*member.handshakes_done) return false;
      member.handshakes.reset();
      member.phase = connected;
      ++connected_count_;
    }
    // The caller goes on to allocate, which must not meet the handshakes of other GPUs either.
    return exchange_ || connected_count_ == members_.size();
  }

  std::unique_ptr<Link> make_link(Route route) override {
    ensure(routes_.contains(route), "a link follows a route of its clique");
    return std::make_unique<NcclLink>(member_of(route.from), member_of(route.to));
  }

  bool swap(Route outward, memory::Stream& stream, const Message& sent, const Message& received) override {
    return member_of(outward.from).carry(member_of(outward.to).rank, stream, sent, received);
  }

  void check(int gpu) override {
    if (auto& communicator = member_of(gpu).communicator) communicator->ready();
  }

  bool disconnect(int gpu) override {
    auto& communicator = member_of(gpu).communicator;
    if (communicator && !communicator->leave()) return false;
    abort(gpu);
    return true;
  }

  void abort(int gpu) noexcept override {
    const auto found = members_.find(gpu);
    if (found == members_.end()) return;
    Member& member = found->second;
    member.communicator.reset();
    member.handshakes.reset();
    member.phase = Member::Phase::gone;
  }

 private:
  Member& member_of(int gpu) {
    ensure(members_.contains(gpu), "the GPU is on a route of the clique");
    return members_.at(gpu);
  }

  /// Made by the first to connect, since an id starts a listener that ends only when all have joined.
  ncclUniqueId id() {
    if (exchange_) return id_of_ranks();
    const std::lock_guard lock{id_mutex_};
    if (!id_) id_ = Communicator::make_id();
    return *id_;
  }

  ncclUniqueId id_of_ranks() const {
    const int first = members_.begin()->first;
    ncclUniqueId id = exchange_->rank() == first ? Communicator::make_id() : ncclUniqueId{};
    const std::span bytes = std::as_writable_bytes(std::span{&id, 1});
    if (exchange_->rank() != first) exchange_->read(first, bytes);
    for (const auto& [rank, member] : members_) {
      if (exchange_->rank() == first && rank != first) exchange_->write(rank, bytes);
    }
    return id;
  }

  /// As one group, whose members progress independently, they need no order among the GPUs.
  std::vector<Transfer> handshakes_of(int gpu) {
    std::vector<Transfer> transfers;
    std::byte* next = member_of(gpu).handshakes.get();
    for (const auto [from, to] : routes_) {
      const std::span bytes{std::exchange(next, next + memory::alignment), memory::alignment};
      if (from == gpu) transfers.push_back({Direction::send, member_of(to).rank, bytes});
      if (to == gpu) transfers.push_back({Direction::receive, member_of(from).rank, bytes});
    }
    return transfers;
  }

  const std::set<Route> routes_;
  std::shared_ptr<Exchange> exchange_;
  std::map<int, Member> members_;
  std::atomic<std::size_t> connected_count_ = 0;
  std::mutex id_mutex_;
  std::optional<ncclUniqueId> id_;
};

}  // namespace

std::unique_ptr<Clique> make_clique(const std::vector<Clique::Route>& routes,
                                    const std::shared_ptr<Exchange>& exchange) {
  return std::make_unique<NcclClique>(routes, exchange);
}

}  // namespace troupe::links::cuda
