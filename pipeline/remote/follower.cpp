#include "pipeline/remote/follower.h"

#include <future>

#include "pipeline/remote/rank_inventory.h"
#include "pipeline/runtime/engine.h"

namespace troupe::pipeline {
namespace {

/// Answers one of rank 0's RPCs, which is done when the last copy is let go.
class Responder {
 public:
  Responder(ControlChannel& channel, std::uint64_t number) : channel_(&channel), number_(number) {
    if (number != 0)
      completion = actors::make_completion([alone = *this] { alone.reply(control::Note::done); });
  }

  void reply(control::Body body) const { channel_->post(0, {std::move(body), number_}); }

  actors::Completion completion;

 private:
  ControlChannel* channel_;
  std::uint64_t number_;
};

/// Stands for an invocation of rank 0's, where its inputs and outputs are.
class RemoteInvocation final : public Invocation {
 public:
  explicit RemoteInvocation(Responder responder) : responder_(std::move(responder)) {}

  Tensor input(std::int64_t /*micro_batch*/, const std::string& /*name*/) override {
    broken("only rank 0 has the caller");
  }
  void output(std::int64_t /*micro_batch*/, const std::string& /*name*/,
              std::span<const std::byte> /*bytes*/) override {
    broken("only rank 0 has the caller");
  }
  void finish(std::exception_ptr /*error*/) override { broken("only rank 0 has a scheduler"); }

 private:
  /// At once, so that it gets there ahead of any error that the skipped work causes on other ranks.
  void failed(const std::exception_ptr& error) override {
    responder_.reply(control::RpcFailure{control::Failure::of(error)});
  }

  Responder responder_;
};

class Follower : Immovable {
 public:
  Follower(ControlChannel& channel, FollowerSetup setup) : channel_(channel), setup_(std::move(setup)) {
    observer_->divert([this](Span span) {
      const std::lock_guard lock{spans_mutex_};
      spans_[span.trace_context.get()].push_back(std::move(span));
    });
  }

  /// Rank 0 has closed the workers already, unless it has given up on some rank.
  ~Follower() {
    if (!workers_.is_started()) return;
    await<device_messages::Abort>();
    await<stage_messages::Unload>();
    await<device_messages::Close>();
  }

  void obey(control::Message message) {
    const Responder responder{channel_, message.rpc};
    try {
      std::visit([&](auto& body) { handle(body, responder); }, message.body);
    } catch (...) {
      channel_.fail(std::current_exception());
    }
  }

 private:
  using Parts = std::vector<std::shared_ptr<const Part>>;

  template <class Message>
  void await() {
    const auto done = std::make_shared<std::promise<void>>();
    const std::future<void> finished = done->get_future();
    workers_.send(Message{actors::make_completion([done] { done->set_value(); })});
    finished.wait();
  }

  /// What the workers take as it is answers to the RPC. The rest is not for them.
  template <class Message>
  void handle(Message& message, const Responder& responder) {
    if constexpr (requires { message.completion; }) message.completion = responder.completion;
    if constexpr (requires { message.reply; })
      message.reply = [responder](const auto& value) { responder.reply(value); };
    if constexpr (std::is_convertible_v<Message, WorkerMessage>) workers_.send(std::move(message));
  }

  void handle(Signal& signal, const Responder& responder) {
    std::visit([&](auto& one) { handle(one, responder); }, signal);
  }

  /// A list that is refused leaves a running pipeline as it is.
  static void handle(control::CapacityQuery& query, const Responder& responder) try {
    responder.reply(answer(query));
  } catch (const Refusal&) {
    responder.reply(control::RpcFailure{control::Failure::of(std::current_exception())});
  }

  void handle(stage_messages::Download& download, const Responder& responder) {
    const auto sink = [exchange = channel_.exchange()](std::size_t /*offset*/,
                                                       std::span<const std::byte> part) {
      exchange->write(0, part);
    };
    workers_.send(stage_messages::Download{download.tensor, sink, responder.completion});
  }

  void handle(control::Load& load, const Responder& responder) {
    std::erase_if(programs_,
                  [&](const auto& entry) { return std::ranges::count(load.programs, entry.first) == 0; });
    for (const auto& [request, numbers, checksums] : load.compiled) {
      const std::vector<SharedProgram> programs = setup_.compile(request, workers_.plan());
      if (!std::ranges::equal(programs, checksums, {}, control::checksum_of)) {
        refuse(
            "the model compiles to other programs here than on rank 0; give every rank the same build of "
            "troupe, the same files and the same kind of processor");
      }
      for (auto number = numbers.begin(); const SharedProgram& program : programs)
        programs_[*number++] = program;
    }
    stage_messages::Load own{.source = source_for(load.restored, responder),
                             .completion = responder.completion,
                             .only_adds = load.only_adds};
    for (const std::uint64_t number : load.programs) own.programs.push_back(programs_.at(number));
    workers_.send(std::move(own));
  }

  /// Only rank 0 opens checkpoints, so the ranks need no file system in common.
  StateSource source_for(const std::vector<bool>& restored, const Responder& responder) const {
    return [=, exchange = channel_.exchange(),
            otherwise = initial_state(setup_.model)](const StateTensor& tensor) {
      memory::ByteSource fetch = [=](std::size_t offset, std::span<std::byte> part) {
        responder.reply(control::Fetch{tensor, offset, part.size()});
        exchange->read(0, part);
      };
      if (!restored.empty() && restored[tensor.key.parameter] && tensor.key.kind != StateKey::Kind::gradient)
        return fetch;
      fetch(0, {});  // Asking for nothing shows rank 0 that loading has not stalled.
      return otherwise(tensor);
    };
  }

  void handle(control::Run& run, const Responder& responder) {
    const auto invocation = std::make_shared<RemoteInvocation>(responder);
    const std::shared_ptr<TraceContext> context = invocation->trace_context;
    invocation->lifetime = observer_->resume(*context = run.trace_context);
    if (run.has_failed)
      invocation->fail(std::make_exception_ptr(Cancelled{"the job has failed on another rank"}));

    Parts parts;
    for (auto& [number, part] : run.parts) {
      part.program = programs_.at(number);
      parts.push_back(std::make_shared<const Part>(std::move(part)));
    }
    const auto batch = std::make_shared<InFlightBatch>(InFlightBatch{invocation, run.fault_index});
    if (context->trace_level.timed)
      batch->completion =
          actors::make_completion([=, this] { responder.reply(take_spans(*context, parts)); });
    Commands commands;
    for (const auto& [part, command] : run.commands)
      commands.commands.push_back({command.ticket, command.kind, command.index, parts[part], batch});
    workers_.send(worker_messages::Run{run.stage, std::move(commands)});
  }

  control::Spans take_spans(const TraceContext& context, const Parts& parts) {
    std::map<std::pair<const Program*, std::int64_t>, std::size_t> places;
    for (std::size_t place = 0; const auto& part : parts)
      places[{part->program.get(), part->micro_batch}] = place++;
    control::Spans spans;
    const std::lock_guard lock{spans_mutex_};
    for (const Span& span : spans_[&context])
      spans.emplace_back(places.at({span.program.get(), span.micro_batch}), span);
    spans_.erase(&context);
    return spans;
  }

  ControlChannel& channel_;
  FollowerSetup setup_;
  std::shared_ptr<Observer> observer_ = std::make_shared<Observer>(setup_.observation);
  std::mutex spans_mutex_;
  std::map<const TraceContext*, std::vector<Span>> spans_;  ///< Of the RPCs under way.
  std::map<std::uint64_t, SharedProgram> programs_;         ///< By rank 0's numbers.
  LocalWorkers workers_{{setup_.model, actors::threads(),
                         [this](const std::exception_ptr& error) { channel_.fail(error); }, observer_,
                         channel_.exchange()}};
};

}  // namespace

void follow_rank_zero(ControlChannel& channel, FollowerSetup setup,
                      const std::function<bool()>& should_stop) {
  Follower follower{channel, std::move(setup)};
  for (bool has_asked = false;;) {
    const std::optional<ControlChannel::Received> received = channel.take({}, std::chrono::milliseconds{50});
    if (received && received->message.is(control::Note::leave)) return;
    if (received) follower.obey(received->message);
    if (!has_asked && should_stop && should_stop()) {
      channel.post(0, {control::Note::stop});
      has_asked = true;
    }
  }
}

}  // namespace troupe::pipeline
