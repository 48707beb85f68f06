#include "kernels/host/loops.h"

#include "kernels/attention.h"
#include "kernels/plain_attention.h"
#include "kernels/portable/launch.h"

namespace troupe::kernels::host {
namespace {

struct LoopLauncher {
  /// An item finds its own operands, which takes about as long as a tuned kernel does for this many elements.
  static constexpr std::int64_t item_cost = 16;

  Threads threads;

  std::int64_t breadth() const { return threads.count(); }

  template <class Item>
  void map(std::int64_t count, const Item& item) const {
    threads.share(count, item_cost, [&](Share share) {
      for (std::int64_t index = share.first; index < share.end; ++index) item(index);
    });
  }

  template <class Row>
  void rows(std::int64_t count, std::int64_t length, const Row& row) const {
    threads.share(count, length * item_cost, [&](Share share) {
      for (std::int64_t index = share.first; index < share.end; ++index) row(portable::SerialTeam{}, index);
    });
  }
};

}  // namespace

std::unique_ptr<Kernel> prepare_loops(const Call& call, Threads threads, portable::Width width) {
  if (attention_of(call) != nullptr)
    return prepare_plain_attention(call,
                                   [&](const Call& part) { return prepare_loops(part, threads, width); });
  return portable::prepare(LoopLauncher{threads}, call, width);
}

}  // namespace troupe::kernels::host
