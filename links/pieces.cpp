#include "links/pieces.h"

#include <algorithm>

#include "base/copy_bytes.h"
#include "base/errors.h"

namespace troupe::links {

namespace {

void ensure_same_sizes(const Pieces& sent, const Pieces& received) {
  ensure(std::ranges::equal(sent, received, {}, std::ranges::size, std::ranges::size),
         "both ends of a link list pieces of the same sizes");
}

}  // namespace

void deliver(const Pieces& sent, const Message& receiver) {
  if (receiver.sink) {
    for (std::size_t piece = 0; piece < sent.size(); ++piece) receiver.sink(piece, sent[piece]);
    return;
  }
  ensure_same_sizes(sent, receiver.pieces);
  for (std::size_t piece = 0; piece < sent.size(); ++piece) {
    copy_bytes(sent[piece], receiver.pieces[piece]);
  }
}

void copy_pieces(memory::Stream& stream, const Pieces& sent, const Pieces& received) {
  ensure_same_sizes(sent, received);
  for (std::size_t piece = 0; piece < sent.size(); ++piece) {
    stream.copy(received[piece].data(), sent[piece].data(), sent[piece].size());
  }
}

}  // namespace troupe::links
