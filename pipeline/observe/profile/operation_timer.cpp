#include "pipeline/observe/profile/operation_timer.h"

#include <chrono>
#include <map>
#include <set>

#include "base/errors.h"
#include "io/stored_tensor.h"
#include "memory/backend.h"
#include "memory/placement.h"
#include "pipeline/compile/flow/precision.h"
#include "pipeline/runtime/stage/executor.h"

namespace troupe::pipeline {
namespace {

using Clock = std::chrono::steady_clock;
using Operation = Dataflow::Operation;

/// Far beyond any cache, so that a run finds its weights as cold as a pipeline would.
constexpr Bytes run_bytes_max = 512_MiB;

std::vector<int> buffers_of(const Operation& operation) {
  std::vector<int> buffers{operation.output};
  for (const Dataflow::Access& input : operation.inputs) buffers.push_back(input.buffer);
  return buffers;
}

class OperationTimer {
 public:
  OperationTimer(const Dataflow& flow, const graph::Model& model, const InputSource& inputs,
                 const Device& device)
      : flow_(flow),
        model_(model),
        inputs_(inputs),
        backend_(memory::open_backend(device)),
        fault_(backend_->allocate_staging(Bytes{sizeof(kernels::Fault)})),
        stream_(backend_->make_stream("profile")),
        library_(kernels::open_library(*backend_, *stream_)),
        last_uses_(flow.buffers.size()) {
    std::construct_at(fault());
    for (int index = 0; index < std::ssize(flow.operations); ++index) {
      for (const int buffer : buffers_of(flow.operations[index])) last_uses_[buffer] = index;
    }
  }

  std::vector<double> time_all() {
    std::vector<double> seconds;
    for (int first = 0; first < std::ssize(flow_.operations);) {
      const int end = end_of_run(first);
      const std::vector<double> of_run = time_run(first, end);
      seconds.insert(seconds.end(), of_run.begin(), of_run.end());
      std::erase_if(waiting_, [&](const auto& entry) { return last_uses_[entry.first] < end; });
      first = end;
    }
    return seconds;
  }

 private:
  struct Launch {
    std::unique_ptr<kernels::Kernel> kernel;
    std::vector<std::byte*> inputs;
    kernels::Arguments arguments;
  };

  /// Offsets, by buffer and, under the complement of its operation's index, by workspace.
  struct Layout {
    std::map<int, Bytes> offsets;
    Bytes total;
  };

  const Device& device() const { return backend_->device(); }
  kernels::Fault* fault() const { return reinterpret_cast<kernels::Fault*>(fault_.get()); }

  bool is_computed_from(int first, int buffer) const {
    const auto* computed = std::get_if<Dataflow::Computed>(&flow_.buffers[buffer].source);
    return computed != nullptr && computed->operation >= first;
  }

  int end_of_run(int first) const {
    std::set<int> held;
    Bytes size;
    for (int end = first; end < std::ssize(flow_.operations); ++end) {
      const Operation& operation = flow_.operations[end];
      size += memory::aligned(operation.workspace_bytes(device()));
      for (const int buffer : buffers_of(operation)) {
        if (held.insert(buffer).second) size += memory::aligned(flow_.buffers[buffer].size);
      }
      if (end == first && size > *device().capacity) {
        refuse("{} alone needs {}, and {} offers {}", describe_node(model_, operation.origin),
               to_string(size), to_string(device()), to_string(*device().capacity));
      }
      if (end > first && size > std::min(*device().capacity, run_bytes_max)) return end;
    }
    return static_cast<int>(flow_.operations.size());
  }

  /// What comes from outside the run lasts throughout, so that the run can be repeated.
  Layout lay_out(int first, int end) const {
    std::map<int, memory::Lifetime> lifetimes;
    for (int index = first; index < end; ++index) {
      const Operation& operation = flow_.operations[index];
      lifetimes[~index] = {operation.workspace_bytes(device()), index, index};
      for (const int buffer : buffers_of(operation)) {
        const bool own = is_computed_from(first, buffer);
        lifetimes.try_emplace(buffer, memory::Lifetime{flow_.buffers[buffer].size, own ? index : first,
                                                       own ? last_uses_[buffer] : end});
      }
    }
    std::vector<memory::Lifetime> listed;
    listed.reserve(lifetimes.size());
    for (const auto& [key, lifetime] : lifetimes) listed.push_back(lifetime);
    const memory::Placement placement = memory::place(listed);
    Layout layout{.total = placement.total};
    for (const auto& [key, lifetime] : lifetimes)
      layout.offsets.emplace(key, placement.offsets[layout.offsets.size()]);
    return layout;
  }

  std::vector<double> time_run(int first, int end) {
    const Layout layout = lay_out(first, end);
    const memory::Allocation arena = backend_->allocate(layout.total);
    const auto address = [&](int key) { return arena.get() + layout.offsets.at(key).count(); };
    const auto bytes_of = [&](int buffer) {
      return std::span{address(buffer), flow_.buffers[buffer].size.count()};
    };
    for (const auto& [key, offset] : layout.offsets) {
      if (key >= 0 && !is_computed_from(first, key) && !bytes_of(key).empty())
        backend_->upload(bytes_of(key), source_of(key));
    }

    std::vector<Launch> launches(end - first);
    for (int index = first; index < end; ++index) {
      const Operation& operation = flow_.operations[index];
      Launch& launch = launches[index - first];
      launch.kernel = library_->prepare(operation.call);
      for (const auto [buffer, offset] : operation.inputs) launch.inputs.push_back(address(buffer) + offset);
      launch.arguments = {launch.inputs, address(operation.output), address(~index), fault(),
                          operation.origin};
    }
    std::vector<double> seconds = median_seconds(launches);

    for (const auto& [key, offset] : layout.offsets) {
      if (key < 0 || !is_computed_from(first, key) || last_uses_[key] < end) continue;
      backend_->download(bytes_of(key), io::sink_into(waiting_[key] = Tensor{flow_.buffers[key].type}));
    }
    return seconds;
  }

  memory::ByteSource source_of(int buffer) const {
    const auto& source = flow_.buffers[buffer].source;
    if (const StateKey* key = flow_.state(buffer)) {
      if (key->kind == StateKey::Kind::weight)
        return weight_source(model_.parameters[key->parameter], flow_.buffers[buffer].type.element);
      return [](std::size_t /*offset*/, std::span<std::byte> part) { std::ranges::fill(part, std::byte{}); };
    }
    if (const auto* input = std::get_if<graph::Input>(&source)) return io::stored(inputs_(input->name)).read;
    const auto* literal = std::get_if<graph::Literal>(&source);
    return io::stored(literal != nullptr ? literal->tensor : waiting_.at(buffer)).read;
  }

  /// The first pass only warms up. Short runs are repeated more often.
  std::vector<double> median_seconds(const std::vector<Launch>& launches) {
    using namespace std::chrono_literals;
    const std::vector<Clock::time_point> warming = pass(launches);
    const std::size_t count = warming.back() - warming.front() < 10ms ? 9 : 3;
    std::vector<std::vector<Clock::time_point>> passes(count);
    for (std::vector<Clock::time_point>& times : passes) times = pass(launches);

    std::vector<double> medians(launches.size());
    std::vector<Clock::duration> durations(count);
    for (std::size_t index = 0; index < launches.size(); ++index) {
      std::ranges::transform(passes, durations.begin(),
                             [&](const auto& times) { return times[index + 1] - times[index]; });
      std::ranges::sort(durations);
      medians[index] = std::chrono::duration<double>{durations[count / 2]}.count();
    }
    return medians;
  }

  /// When the first launch starts, and when each ends.
  std::vector<Clock::time_point> pass(const std::vector<Launch>& launches) {
    std::vector<Clock::time_point> times;
    times.reserve(launches.size() + 1);
    const auto note_time = [&] { times.push_back(Clock::now()); };
    if (device().kind == DeviceKind::host) {
      stream_->submit([&] {
        note_time();
        for (const Launch& launch : launches) launch.kernel->launch(launch.arguments), note_time();
      });
    } else {
      note_time();
      for (const Launch& launch : launches) {
        stream_->submit([&] { launch.kernel->launch(launch.arguments); });
        stream_->notify(note_time);
        stream_->poll();
      }
      while (stream_->poll()) {
      }
    }
    stream_->synchronize();
    if (fault()->raised != 0) {
      refuse("the index {} is out of range for {} entries, in {}; check the data's token ids and labels",
             fault()->index, fault()->size, describe_node(model_, fault()->tag));
    }
    return times;
  }

  const Dataflow& flow_;
  const graph::Model& model_;
  const InputSource& inputs_;
  std::unique_ptr<memory::Backend> backend_;
  memory::Allocation fault_;
  std::unique_ptr<memory::Stream> stream_;
  std::unique_ptr<kernels::Library> library_;
  std::vector<int> last_uses_;     ///< By buffer.
  std::map<int, Tensor> waiting_;  ///< What earlier runs computed for later ones.
};

}  // namespace

std::vector<double> time_operations(const Dataflow& flow, const graph::Model& model,
                                    const InputSource& inputs, const Device& device) {
  return OperationTimer{flow, model, inputs, device}.time_all();
}

}  // namespace troupe::pipeline
