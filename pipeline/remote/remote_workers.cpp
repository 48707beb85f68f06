#include "pipeline/remote/remote_workers.h"

#include <future>

#include "base/lists.h"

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
void deliver(const control::Body& body, const actors::Address<Value>& reply) {
  reply(std::get<Value>(body));
}

}  // namespace

void RemoteWorkers::ask(int rank, control::Body body, ReplyHandler handler) {
  const std::lock_guard lock{mutex_};
  if (departed_.contains(rank)) return;
  rpcs_[{rank, next_rpc_}] = std::move(handler);
  channel_->post(rank, {std::move(body), next_rpc_++});
}

void RemoteWorkers::ask_all(const control::Body& body, const ReplyHandler& handler) {
  for (const int rank : channel_->correspondents()) ask(rank, body, handler);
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
  if (channel_->topology().machines[rank] != channel_->topology().machines[0] &&
      !message.is(control::Note::leave)) {
    // The quickest message so far tells the difference between the clocks best.
    const actors::Duration lag = received.time - message.sent_at;
    actors::Duration& skew = skews_.try_emplace(rank, lag).first->second;
    skew = std::min(skew, lag);
  }
  const auto rpc = rpcs_.find({rank, message.rpc});
  if (message.is(control::Note::leave)) {
    departed_.insert(rank);
    rpcs_.erase(rpcs_.lower_bound({rank, 0}), rpcs_.lower_bound({rank + 1, 0}));
  } else if (rpc == rpcs_.end()) {
    if (message.is(control::Note::stop)) is_asked_to_stop_ = true;
  } else if (message.is(control::Note::done)) {
    rpcs_.erase(rpc);
  } else {
    rpc->second(received);
  }
}

std::vector<Device> RemoteWorkers::resolve(std::vector<Device> devices, std::span<const Bytes> held) {
  const std::vector<control::CapacityQuery> queries = inventory_.queries(devices, held);
  devices.front() = answer(queries.front());
  std::vector<std::future<bool>> answered(devices.size());
  const auto replies = std::make_shared<std::vector<control::Body>>(devices.size());
  for (int rank = 1; rank < std::ssize(devices); ++rank) {
    const auto promise = std::make_shared<std::promise<bool>>();
    answered[rank] = promise->get_future();
    ask(rank, queries[rank],
        [replies, completion = actors::make_completion([promise] { promise->set_value(true); })](
            const ControlChannel::Received& reply) { (*replies)[reply.sender] = reply.message.body; });
  }
  for (int rank = 1; rank < std::ssize(devices); ++rank) {
    exchange()->await(std::move(answered[rank]), rank);
    channel_->throw_if_failed();

    if (const auto* refused = std::get_if<control::RpcFailure>(&(*replies)[rank]))
      refuse("rank {}: {}", rank, refused->failure.message);
    devices[rank] = std::get<Device>((*replies)[rank]);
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
  ask_all(signal, [signal](const ControlChannel::Received& received) {
    const auto pass_on = [&](const auto& one) {
      if constexpr (requires { one.reply; }) deliver(received.message.body, one.reply);
    };
    std::visit(pass_on, signal);
  });
}

void RemoteWorkers::forward(const worker_messages::Start& start) {
  plan_ = std::make_shared<const Plan>(start.plan);
  programs_.clear();
  channel_->post_all(start);
}

void RemoteWorkers::forward(const device_messages::Configure& configure) {
  ask_all(configure, [completion = configure.completion](const ControlChannel::Received& /*reply*/) {});
}

void RemoteWorkers::forward(const stage_messages::Load& load) {
  const std::set kept(load.programs.begin(), load.programs.end());
  std::erase_if(programs_, [&](const auto& entry) { return !kept.contains(entry.first); });
  control::Load numbered{.restored = load.install_request.restored, .only_adds = load.only_adds};
  const auto new_number = [&](const SharedProgram& program) { return programs_[program] = next_program_++; };
  for (const CompileRequest& request : load.install_request.compile_requests) {
    if (programs_.contains(request.programs.front())) continue;
    numbered.compiled.push_back({request, transformed(request.programs, new_number),
                                 transformed(request.programs, control::checksum_of)});
  }
  for (const SharedProgram& program : load.programs) numbered.programs.push_back(programs_.at(program));
  ask_all(numbered,
          [this, source = load.source, completion = load.completion](const ControlChannel::Received& reply) {
            const auto& wanted = std::get<control::Fetch>(reply.message.body);
            const memory::ByteSource read = source(wanted.tensor);
            in_chunks(wanted.size, [&](std::size_t offset, std::span<std::byte> chunk) {
              read(wanted.offset + offset, chunk);
              exchange()->write(reply.sender, chunk);
            });
          });
}

/// The scheduler is at a barrier, so it may as well wait here.
void RemoteWorkers::forward(const stage_messages::Download& download) {
  const int rank = plan_->rank_of(download.tensor.stage);
  ask(rank, download, [completion = download.completion](const ControlChannel::Received& /*reply*/) {});
  in_chunks(download.tensor.type.bytes().count(), [&](std::size_t offset, std::span<std::byte> chunk) {
    exchange()->read(rank, chunk);
    download.sink(offset, chunk);
  });
}

void RemoteWorkers::forward(worker_messages::Run& run) {
  std::vector<Command>& commands = run.commands.commands;
  for (auto first = commands.begin(); first != commands.end();) {
    const auto is_of_batch = [batch = first->batch](const Command& one) { return one.batch == batch; };
    const auto end = std::stable_partition(first, commands.end(), is_of_batch);
    forward_batch(run.stage, {std::exchange(first, end), end});
  }
}

void RemoteWorkers::forward_batch(int stage, std::span<const Command> commands) {
  const std::shared_ptr<const InFlightBatch>& batch = commands.front().batch;
  control::Run run{stage, batch->fault_index, *batch->invocation->trace_context,
                   batch->invocation->has_failed()};
  std::vector<SharedProgram> programs;  // By part.
  std::map<const Part*, std::size_t> places;
  for (const Command& command : commands) {
    const auto [place, is_new] = places.try_emplace(command.part.get(), programs.size());
    if (is_new)
      run.parts.emplace_back(programs_.at(programs.emplace_back(command.part->program)), *command.part);
    run.commands.emplace_back(place->second, command);
  }
  const auto hear_outcome = [this, batch, programs, plan = plan_](const ControlChannel::Received& reply) {
    if (const auto* failed = std::get_if<control::RpcFailure>(&reply.message.body))
      return batch->invocation->fail(failed->failure.error());
    for (auto [part, span] : std::get<control::Spans>(reply.message.body)) {
      span.trace_context = batch->invocation->trace_context;
      span.plan = observer_->share(*plan);
      span.program = programs[part];
      record(reply.sender, std::move(span));
    }
  };
  ask(plan_->rank_of(stage), std::move(run), hear_outcome);
}

void RemoteWorkers::record(int sender, Span span) const {
  const actors::Duration skew = skews_.contains(sender) ? skews_.at(sender) : actors::Duration{};
  span.interval = {span.interval.start + skew, span.interval.end + skew};
  for (Span::Node& node : span.nodes) node.start += skew;
  observer_->record(std::move(span));
}

}  // namespace troupe::pipeline
