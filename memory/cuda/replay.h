#pragma once

#include <functional>

#include "memory/stream.h"

namespace troupe::memory::cuda {

/// Captures what `enqueue` puts on a GPU's stream as a CUDA graph, and runs none of it. The result enqueues
/// all of that with one call, at the same addresses. Throws Error, and leaves the stream usable, if that
/// fails.
///
/// Making the graph, its first launch and its end may wait for the whole GPU, so they are for when no
/// transfer is in flight there. A build without the toolkit has this too.
Stream::Task capture(Stream& stream, const std::function<void()>& enqueue);

}  // namespace troupe::memory::cuda
