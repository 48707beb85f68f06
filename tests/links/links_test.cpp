#include <gmock/gmock.h>

#include <future>
#include <thread>

#include "links/traffic.h"
#include "memory/host_backend.h"
#include "memory/host_stream.h"
#include "troupe/error.h"

namespace troupe::links {
namespace {

using memory::HostStream;

TEST(Links, CarryMessagesInOrder) {
  for (unsigned seed = 0; seed < 3; ++seed) {
    expect_carried(make_host_link(), {}, true, seed);
    expect_carried(make_upload_link(), {}, false, seed);
    expect_carried(make_download_link(), {}, true, seed);
  }
}

/// Two streams, and a message of two pieces for each. The test's thread drives both.
class OneMessage : public testing::Test {
 protected:
  std::unique_ptr<Link> reserved(std::unique_ptr<Link> link) {
    link->reserve(backend, Bytes{sent.size()});
    return link;
  }

  memory::HostBackend backend{{}};
  Data sent{std::byte{1}, std::byte{2}, std::byte{3}};
  Data received = Data(3);
  Message outgoing = cut(sent.data(), {1, 2});
  Message incoming = cut(received.data(), {1, 2});
  HostStream sender{"sender"};
  HostStream receiver{"receiver"};
};

TEST_F(OneMessage, GoesToASinkInPlaceOfACopy) {
  for (const auto make : {make_host_link, make_download_link, make_local_link}) {
    std::vector<Data> pieces(2);
    incoming.sink = [&](std::size_t piece, std::span<const std::byte> bytes) {
      pieces[piece].assign(bytes.begin(), bytes.end());
    };
    const auto link = reserved(make());
    ASSERT_TRUE(link->send(sender, outgoing));
    ASSERT_TRUE(link->receive(receiver, incoming));
    receiver.synchronize();
    EXPECT_EQ(pieces, (std::vector<Data>{{sent[0]}, {sent[1], sent[2]}}));
    EXPECT_EQ(received, Data(3));
  }
}

TEST_F(OneMessage, IsCopiedInStreamOrderByALocalLink) {
  const auto link = make_local_link();
  sender.submit([&] { sent[0] = std::byte{9}; });
  link->send(sender, outgoing);
  link->receive(sender, incoming);
  sender.fill_zero(sent.data(), sent.size());
  sender.synchronize();
  EXPECT_EQ(received, (Data{std::byte{9}, std::byte{2}, std::byte{3}}));
  EXPECT_THROW(link->receive(sender, incoming), Error);
}

TEST_F(OneMessage, NeverHoldsTheGpuThatAwaitsAnUpload) {
  const auto link = reserved(make_upload_link());
  EXPECT_FALSE(link->receive(receiver, incoming));
  receiver.synchronize();
  link->send(sender, outgoing);
  sender.synchronize();
  EXPECT_TRUE(link->receive(receiver, incoming));
  receiver.synchronize();
  EXPECT_EQ(received, sent);
}

TEST_F(OneMessage, NeverHoldsTheGpuWhoseDownloadsAreNotTaken) {
  const auto link = reserved(make_download_link());
  EXPECT_TRUE(link->send(sender, outgoing));
  EXPECT_TRUE(link->send(sender, outgoing));
  sender.synchronize();
  EXPECT_FALSE(link->send(sender, outgoing));
  link->receive(receiver, incoming);
  receiver.synchronize();
  EXPECT_TRUE(link->send(sender, outgoing));
  sender.synchronize();
}

TEST_F(OneMessage, CrossesAnotherInASwap) {
  const auto there = make_host_link();
  const auto back = make_host_link();
  Data answer{std::byte{4}, std::byte{5}};
  Data answered(2);
  const Data expected = sent;
  swap_between_hosts(sender, *there, outgoing, *back, cut(answered.data(), {2}));
  sender.fill_zero(sent.data(), sent.size());

  // The answer is taken before the first message is, which still holds its sender.
  back->send(receiver, cut(answer.data(), {2}));
  receiver.synchronize();
  EXPECT_EQ(answered, answer);
  there->receive(receiver, incoming);
  sender.synchronize();
  EXPECT_EQ(received, expected);
  EXPECT_EQ(sent, Data(3));
}

TEST_F(OneMessage, LetsGoOfBothEndsOnAbort) {
  for (const auto make : {make_host_link, make_upload_link, make_download_link}) {
    const auto unread = reserved(make());
    const auto unwritten = reserved(make());
    for (int message = 0; message < 3; ++message) unread->send(sender, outgoing);
    unwritten->receive(receiver, incoming);
    std::jthread{[&] { unread->abort(), unwritten->abort(); }}.join();
    EXPECT_TRUE(unread->send(sender, outgoing));
    EXPECT_TRUE(unwritten->receive(receiver, incoming));
    sender.synchronize();
    receiver.synchronize();
    EXPECT_EQ(received, Data(3));
  }
}

TEST_F(OneMessage, HoldsAnAbortedSenderUntilItHasBeenRead) {
  const auto link = make_host_link();
  std::promise<void> moved_on;
  const std::future<void> sender_moved_on = moved_on.get_future();
  std::vector<std::future_status> while_reading;
  incoming.sink = [&](std::size_t /*piece*/, std::span<const std::byte> /*bytes*/) {
    link->abort();
    while_reading.push_back(sender_moved_on.wait_for(std::chrono::milliseconds{10}));
  };
  link->send(sender, outgoing);
  sender.submit([&] { moved_on.set_value(); });
  link->receive(receiver, incoming);
  sender.synchronize();
  receiver.synchronize();
  EXPECT_EQ(while_reading, std::vector(2, std::future_status::timeout));
}

TEST_F(OneMessage, OfOtherSizesFailsWithoutHoldingThePeer) {
  for (const auto make : {make_host_link, make_download_link}) {
    const auto link = reserved(make());
    link->send(sender, outgoing);
    link->receive(receiver, cut(received.data(), {2, 1}));
    EXPECT_THAT([&] { receiver.synchronize(); },
                testing::ThrowsMessage<Error>(testing::HasSubstr("same sizes")));
    sender.synchronize();
    EXPECT_EQ(received, Data(3));
  }
}

TEST_F(OneMessage, ThatExceedsTheReservedRoomFails) {
  const auto link = make_upload_link();
  link->reserve(backend, Bytes{2});
  link->send(sender, outgoing);
  EXPECT_THAT([&] { sender.synchronize(); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("room reserved")));
}

}  // namespace
}  // namespace troupe::links
