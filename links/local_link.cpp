#include <optional>
#include <utility>

#include "base/errors.h"
#include "links/link.h"
#include "links/pieces.h"

namespace troupe::links {

namespace {

class LocalLink final : public Link {
 public:
  bool send(memory::Stream& /*stream*/, const Message& message) override {
    ensure(!sent_, "a local send is received before the next one");
    sent_ = message.pieces;
    return true;
  }

  bool receive(memory::Stream& stream, const Message& message) override {
    ensure(sent_.has_value(), "a local receive follows its send");
    Pieces sent = *std::exchange(sent_, std::nullopt);
    if (message.sink) {
      stream.submit([sent = std::move(sent), message] { deliver(sent, message); });
    } else {
      copy_pieces(stream, sent, message.pieces);
    }
    return true;
  }

 private:
  std::optional<Pieces> sent_;
};

}  // namespace

std::unique_ptr<Link> make_local_link() { return std::make_unique<LocalLink>(); }

}  // namespace troupe::links
