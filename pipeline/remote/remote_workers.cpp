#include "pipeline/remote/remote_workers.h"

#include <future>

namespace troupe::pipeline {
namespace {

constexpr std::size_t chunk_size = std::size_t{4} << 20U;

/// Goes through `size` bytes with one small buffer.
void in_chunks(std::size_t size, const std::function<void(std::size_t offset, std::span<std::byte>)>& visit) {
  std::vector<std::byte> chunk(std::min(size, chunk_size));
  for (std::size_t offset = 0; offset < size; offset += chunk_size)
    visit(offset, std::span{chunk}.first(std::min(chunk_size, size - offset)));
}

template <class Value>
void deliver_reply(const std::string& bytes, const actors::Address<Value>& reply) {
  decltype(encode(std::declval<const Value&>())) encoded;
  ensure(encoded.ParseFromString(bytes), "a reply is of the kind that its signal asks for");
  reply(decode(encoded));
}

}  // namespace

void RemoteWorkers::ask(int rank, control::Message message, ReplyHandler handler) {
  const std::lock_guard lock{mutex_};
  if (departed_.contains(rank)) return;
  message.set_rpc(next_rpc_);
  rpcs_[{rank, next_rpc_++}] = std::move(handler);
  channel_->post(rank, std::move(message));
}

void RemoteWorkers::ask_all(const control::Message& message, const ReplyHandler& handler) {
  for (const int rank : channel_->correspondents()) ask(rank, message, handler);
}

void RemoteWorkers::post_all(const control::Message& message) const {
  for (const int rank : channel_->correspondents()) channel_->post(rank, message);
}

void RemoteWorkers::read_messages(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    try {
      if (const std::optional<ControlChannel::Received> received = channel_->take(stop)) hear(*received);
    } catch (...) {
      channel_->fail(std::current_exception());
    }
  }
}

void RemoteWorkers::hear(const ControlChannel::Received& received) {
  const int rank = received.sender;
  const control::Message& message = received.message;
  const std::lock_guard lock{mutex_};
  if (channel_->topology().machines[rank] != channel_->topology().machines[0] && message.sent_at() != 0) {
    // The quickest message so far tells the difference between the clocks best.
    const std::int64_t lag = encode(received.time) - message.sent_at();
    std::int64_t& skew = skews_.try_emplace(rank, lag).first->second;
    skew = std::min(skew, lag);
  }
  const auto rpc = rpcs_.find({rank, message.rpc()});
  if (is_leave(message)) {
    departed_.insert(rank);
    rpcs_.erase(rpcs_.lower_bound({rank, 0}), rpcs_.lower_bound({rank + 1, 0}));
  } else if (rpc == rpcs_.end()) {
    if (message.has_note() && message.note() == control::STOP) is_asked_to_stop_ = true;
  } else if (message.has_note()) {
    rpcs_.erase(rpc);
  } else {
    rpc->second(received);
  }
}

std::vector<Device> RemoteWorkers::resolve(std::vector<Device> devices, std::span<const Bytes> held) {
  const std::vector<control::CapacityQuery> queries = inventory_.queries(devices, held);
  devices.front() = answer(queries.front());
  std::vector<std::future<bool>> answered(devices.size());
  const auto replies = std::make_shared<std::vector<control::Message>>(devices.size());
  for (int rank = 1; rank < std::ssize(devices); ++rank) {
    const auto promise = std::make_shared<std::promise<bool>>();
    answered[rank] = promise->get_future();
    control::Message message;
    *message.mutable_query() = queries[rank];
    ask(rank, std::move(message),
        [replies, completion = actors::make_completion([promise] { promise->set_value(true); })](
            const ControlChannel::Received& reply) { (*replies)[reply.sender] = reply.message; });
  }
  for (int rank = 1; rank < std::ssize(devices); ++rank) {
    exchange()->await(std::move(answered[rank]), rank);
    channel_->throw_if_failed();
    const control::Message& reply = (*replies)[rank];
    if (reply.has_invocation_failure()) refuse("rank {}: {}", rank, reply.invocation_failure().message());
    devices[rank] = decode(reply.device());
  }
  return devices;
}

void RemoteWorkers::attach(actors::Supervisor supervisor, std::shared_ptr<Observer> observer) {
  const std::lock_guard lock{mutex_};
  observer_ = std::move(observer);
  channel_->set_supervisor(std::move(supervisor));
}

void RemoteWorkers::detach() {
  const std::lock_guard lock{mutex_};
  channel_->set_supervisor(nullptr);
  if (!rpcs_.empty()) exchange()->progress_thread().abandon();
  rpcs_.clear();
}

void RemoteWorkers::send(WorkerMessage message) {
  std::visit([this](auto& one) { forward(one); }, message);
}

void RemoteWorkers::forward(const Signal& signal) {
  control::Message message;
  message.set_signal(signal.index());
  ask_all(message, [signal](const ControlChannel::Received& received) {
    const auto pass_on = [&](const auto& one) {
      if constexpr (requires { one.reply; }) deliver_reply(received.message.reply(), one.reply);
    };
    std::visit(pass_on, signal);
  });
}

void RemoteWorkers::forward(const worker_messages::Start& start) {
  plan_ = std::make_shared<const Plan>(start.plan);
  programs_.clear();
  control::Message message;
  *message.mutable_start() = encode(start.plan);
  post_all(message);
}

void RemoteWorkers::forward(const device_messages::Configure& configure) {
  control::Message message;
  *message.mutable_configure() = encode(configure);
  ask_all(message, [completion = configure.completion](const ControlChannel::Received& /*reply*/) {});
}

void RemoteWorkers::forward(const worker_messages::Migrate& migration) {
  control::Message message;
  control::Migrate& encoded = *message.mutable_migrate();
  *encoded.mutable_plan() = encode(migration.after);
  for (const DetachedState& state : *migration.sizes) *encoded.add_detached() = encode(state);
  for (const StateTensor& tensor : migration.state) *encoded.add_state() = encode(tensor);
  post_all(message);
}

void RemoteWorkers::forward(worker_messages::Run& run) {
  std::vector<Command>& commands = run.commands.commands;
  for (auto first = commands.begin(); first != commands.end();) {
    const std::shared_ptr<const InFlightBatch> batch = first->batch;
    const auto end =
        std::stable_partition(first, commands.end(), [&](const Command& one) { return one.batch == batch; });
    forward_batch(run.stage, batch, {std::exchange(first, end), end});
  }
}

void RemoteWorkers::forward(const stage_messages::Load& load) {
  control::Message message;
  std::erase_if(programs_,
                [&](const auto& entry) { return std::ranges::count(load.programs, entry.first) == 0; });
  for (const CompileRequest& request : load.install_request.compile_requests) {
    if (programs_.contains(request.programs.front())) continue;
    control::CompileRequest& encoded = *message.mutable_load()->add_compile_requests() = encode(request);
    for (const SharedProgram& program : request.programs)
      encoded.add_programs(programs_[program] = next_program_++);
  }
  for (const SharedProgram& program : load.programs)
    message.mutable_load()->add_programs(programs_.at(program));
  for (const bool is_restored : load.install_request.restored)
    message.mutable_load()->add_restored(is_restored);
  ask_all(message,
          [this, source = load.source, completion = load.completion](const ControlChannel::Received& reply) {
            try {
              supply(reply.sender, reply.message.fetch(), source);
            } catch (...) {
              channel_->fail(std::current_exception());
            }
          });
}

void RemoteWorkers::supply(int rank, const control::State& wanted, const StateSource& source) const {
  const memory::ByteSource read = source(decode(wanted));
  in_chunks(wanted.size(), [&](std::size_t offset, std::span<std::byte> chunk) {
    read(wanted.offset() + offset, chunk);
    exchange()->write(rank, chunk);
  });
}

/// The scheduler is at a barrier, so it may as well wait here.
void RemoteWorkers::forward(const stage_messages::Download& download) {
  const int rank = plan_->rank_of(download.tensor.stage);
  control::Message message;
  *message.mutable_download() = encode(download.tensor);
  ask(rank, std::move(message),
      [completion = download.completion](const ControlChannel::Received& /*reply*/) {});
  in_chunks(download.tensor.type.bytes().count(), [&](std::size_t offset, std::span<std::byte> chunk) {
    exchange()->read(rank, chunk);
    download.sink(offset, chunk);
  });
}

void RemoteWorkers::forward_batch(int stage, const std::shared_ptr<const InFlightBatch>& batch,
                                  std::span<const Command> commands) {
  control::Message message;
  control::Commands& encoded = *message.mutable_commands();
  const TraceContext& trace_context = *batch->invocation->trace_context;
  encoded.set_stage(stage);
  encoded.set_slot(batch->fault_index);
  encoded.set_kind(static_cast<int>(trace_context.kind));
  encoded.set_number(trace_context.number);
  encoded.set_tag(trace_context.tag);
  encoded.set_has_failed(batch->invocation->has_failed());

  Parts parts;
  std::map<const Part*, std::uint64_t> places;
  for (const Command& one : commands) {
    const auto [place, is_new] = places.try_emplace(one.part.get(), parts.size());
    if (is_new) {
      control::Part& part = *encoded.add_parts();
      const auto& [program, micro_batch, offsets, is_turned] = *parts.emplace_back(one.part);
      part.set_program(programs_.at(program));
      part.set_micro_batch(micro_batch);
      for (const Bytes offset : offsets) part.add_offsets(offset.count());
      part.set_is_turned(is_turned);
    }
    encoded.add_commands(one.ticket);
    encoded.add_commands(static_cast<std::uint64_t>(one.kind));
    encoded.add_commands(one.index);
    encoded.add_commands(place->second);
  }
  ask(plan_->rank_of(stage), std::move(message),
      [this, batch, parts = std::move(parts), plan = plan_](const ControlChannel::Received& reply) {
        if (reply.message.has_invocation_failure())
          batch->invocation->fail(decode(reply.message.invocation_failure()));
        if (reply.message.has_spans()) record(reply, *batch, parts, observer_->share(*plan));
      });
}

void RemoteWorkers::record(const ControlChannel::Received& received, const InFlightBatch& batch,
                           const Parts& parts, const std::shared_ptr<const Plan>& plan) const {
  const std::int64_t skew = skews_.contains(received.sender) ? skews_.at(received.sender) : 0;
  const auto time_of = [&](std::int64_t theirs) {
    return std::chrono::steady_clock::time_point{actors::Duration{theirs + skew}};
  };
  for (const control::Span& span : received.message.spans().spans()) {
    std::vector<Span::Node> nodes;
    for (auto node = span.nodes().begin(); node != span.nodes().end(); node += 2)
      nodes.push_back({static_cast<graph::Origin>(node[0]), time_of(node[1])});
    const Part& part = *parts[span.part()];
    observer_->record({batch.invocation->trace_context,
                       plan,
                       part.program,
                       static_cast<Command::Kind>(span.kind()),
                       span.index(),
                       part.micro_batch,
                       {time_of(span.start()), time_of(span.end())},
                       std::move(nodes)});
  }
}

}  // namespace troupe::pipeline
