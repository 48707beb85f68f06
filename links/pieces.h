#pragma once

#include "links/link.h"

namespace troupe::links {

using Pieces = std::vector<std::span<std::byte>>;

/// Copies between host addresses on the calling thread, or calls the receiver's sink.
void deliver(const Pieces& sent, const Message& receiver);

/// Enqueues a copy of each piece.
void copy_pieces(memory::Stream& stream, const Pieces& sent, const Pieces& received);

}  // namespace troupe::links
