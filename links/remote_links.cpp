#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "links/exchange.h"
#include "links/host_link.h"
#include "memory/host_stream.h"

namespace troupe::links {
namespace {

/// A host stream's worker waits while the progress thread moves the pieces.
class RemoteLink final : public HostLink {
 public:
  RemoteLink(std::shared_ptr<Exchange> exchange, Channel channel)
      : exchange_(std::move(exchange)), channel_(channel) {}

  void start_send(memory::Stream& stream, const Message& message) override {
    stream.submit([exchange = exchange_, channel = channel_, pieces = message.pieces, sending = sending_] {
      *sending = exchange->start_send(channel, pieces);
    });
  }

  void finish_send(memory::Stream& stream) override {
    stream.submit([sending = sending_] { sending->get(); });
  }

  bool receive(memory::Stream& stream, const Message& message) override {
    stream.submit(
        [exchange = exchange_, channel = channel_, message] { exchange->receive(channel, message); });
    return true;
  }

  void abort() override { exchange_->close(); }

 private:
  std::shared_ptr<Exchange> exchange_;
  Channel channel_;
  std::shared_ptr<std::future<bool>> sending_ = std::make_shared<std::future<bool>>();
};

/// A thread of its own plays the host's end of a staged link, and passes the messages on.
class RelayLink : public Link {
 public:
  RelayLink(std::unique_ptr<Link> staged, std::shared_ptr<Exchange> exchange, Channel channel)
      : staged_(std::move(staged)), exchange_(std::move(exchange)), channel_(channel) {}

  // A message is over for the pipeline once the other rank has it, which may be before the relay has heard.
  void reserve(memory::Backend& gpu, Bytes message) override {
    relay_.synchronize();
    staged_->reserve(gpu, message);
  }

  void release() override {
    relay_.synchronize();
    staged_->release();
  }

  void abort() override {
    staged_->abort();
    exchange_->close();
  }

 protected:
  std::unique_ptr<Link> staged_;
  std::shared_ptr<Exchange> exchange_;
  Channel channel_;
  std::vector<std::byte> received_;  ///< Of an upload, on its way to the pinned memory.
  memory::HostStream relay_{"relay"};
};

class RemoteDownloadLink final : public RelayLink {
 public:
  using RelayLink::RelayLink;

  bool send(memory::Stream& gpu, const Message& message) override {
    if (!staged_->send(gpu, message)) return false;
    return staged_->receive(relay_, {.sink = [this](std::size_t /*piece*/, std::span<const std::byte> bytes) {
                              const std::span piece{const_cast<std::byte*>(bytes.data()), bytes.size()};
                              exchange_->send(channel_, {&piece, 1});
                            }});
  }

  bool receive(memory::Stream& /*stream*/, const Message& /*message*/) override {
    broken("the far end of a link is another rank's");
  }
};

class RemoteUploadLink final : public RelayLink {
 public:
  using RelayLink::RelayLink;

  void reserve(memory::Backend& gpu, Bytes message) override {
    RelayLink::reserve(gpu, message);
    received_.resize(std::max(received_.size(), message.count()));
  }

  bool send(memory::Stream& /*stream*/, const Message& /*message*/) override {
    broken("the far end of a link is another rank's");
  }

  bool receive(memory::Stream& gpu, const Message& message) override {
    if (!std::exchange(is_awaited_, true)) fetch(message);
    relay_.poll();
    is_awaited_ = !staged_->receive(gpu, message);
    return !is_awaited_;
  }

 private:
  void fetch(const Message& message) {
    Message staged;
    for (std::span<std::byte> rest{received_}; const std::span<std::byte> piece : message.pieces) {
      ensure(piece.size() <= rest.size(), "a message fits the room reserved on its link");
      staged.pieces.push_back(std::exchange(rest, rest.subspan(piece.size())).first(piece.size()));
    }
    relay_.submit([exchange = exchange_, channel = channel_, staged] { exchange->receive(channel, staged); });
    staged_->send(relay_, staged);
  }

  bool is_awaited_ = false;
};

}  // namespace

std::unique_ptr<Link> make_remote_link(std::shared_ptr<Exchange> exchange, Channel channel) {
  return std::make_unique<RemoteLink>(std::move(exchange), channel);
}

std::unique_ptr<Link> make_remote_upload_link(std::shared_ptr<Exchange> exchange, Channel channel) {
  return std::make_unique<RemoteUploadLink>(make_upload_link(), std::move(exchange), channel);
}

std::unique_ptr<Link> make_remote_download_link(std::shared_ptr<Exchange> exchange, Channel channel) {
  return std::make_unique<RemoteDownloadLink>(make_download_link(), std::move(exchange), channel);
}

}  // namespace troupe::links
