#include "pipeline/remote/follower.h"

#include <boost/mp11/algorithm.hpp>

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
      completion = actors::make_completion([alone = *this] { alone.reply(message_with(control::DONE)); });
  }

  void reply(control::Message message) const {
    message.set_rpc(number_);
    channel_->post(0, std::move(message));
  }

  void reply(const std::exception_ptr& error) const {
    control::Message message;
    *message.mutable_invocation_failure() = encode(error);
    reply(std::move(message));
  }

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
  void failed(const std::exception_ptr& error) override { responder_.reply(error); }

  Responder responder_;
};

/// The signal at that place in the variant, which answers to the RPC.
Signal signal_at(std::size_t index, const Responder& responder) {
  return boost::mp11::mp_with_index<std::variant_size_v<Signal>>(index, [&](auto place) -> Signal {
    std::variant_alternative_t<decltype(place)::value, Signal> signal;
    if constexpr (requires { signal.completion; }) signal.completion = responder.completion;
    if constexpr (requires { signal.reply; }) {
      signal.reply = [responder](const auto& value) {
        control::Message message;
        message.set_reply(encode(value).SerializeAsString());
        responder.reply(std::move(message));
      };
    }
    return signal;
  });
}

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

  void obey(const control::Message& message) {
    const Responder responder{channel_, message.rpc()};
    try {
      switch (message.body_case()) {
        case control::Message::kSignal: return workers_.send(signal_at(message.signal(), responder));
        case control::Message::kQuery: return query(message.query(), responder);
        case control::Message::kStart: return workers_.send(worker_messages::Start{decode(message.start())});
        case control::Message::kConfigure: return configure(decode(message.configure()), responder);
        case control::Message::kLoad: return load(message.load(), responder);
        case control::Message::kCommands: return carry_out(message.commands(), responder);
        case control::Message::kDownload: return download(decode(message.download()), responder);
        case control::Message::kMigrate: return migrate(message.migrate());
        default: return;
      }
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

  /// A list that is refused leaves a running pipeline as it is.
  static void query(const control::CapacityQuery& query, const Responder& responder) try {
    control::Message message;
    *message.mutable_device() = encode(answer(query));
    responder.reply(std::move(message));
  } catch (const Refusal&) {
    responder.reply(std::current_exception());
  }

  void configure(device_messages::Configure configure, const Responder& responder) {
    configure.completion = responder.completion;
    workers_.send(std::move(configure));
  }

  void load(const control::Load& load, const Responder& responder) {
    std::erase_if(programs_,
                  [&](const auto& entry) { return std::ranges::count(load.programs(), entry.first) == 0; });
    for (const control::CompileRequest& request : load.compile_requests()) compile(request);
    std::vector<SharedProgram> programs;
    for (const std::uint64_t number : load.programs()) programs.push_back(programs_.at(number));
    workers_.send(
        stage_messages::Load{std::move(programs), source_for(load, responder), responder.completion});
  }

  void compile(const control::CompileRequest& request) {
    const std::vector<SharedProgram> programs = setup_.compile(decode(request), workers_.plan());
    const auto checksum = [](const SharedProgram& program) { return checksum_of(*program); };
    if (!std::ranges::equal(programs, request.checksums(), {}, checksum)) {
      refuse(
          "the model compiles to other programs here than on rank 0; give every rank the same build of "
          "troupe, the same files and the same kind of processor");
    }
    for (int index = 0; const SharedProgram& program : programs)
      programs_[request.programs(index++)] = program;
  }

  /// Only rank 0 opens checkpoints, so the ranks need no file system in common.
  StateSource source_for(const control::Load& load, const Responder& responder) const {
    return [responder, exchange = channel_.exchange(), otherwise = initial_state(setup_.model),
            restored = std::vector<bool>(load.restored().begin(), load.restored().end())](
               const StateTensor& tensor) {
      const memory::ByteSource fetch = [responder, exchange, tensor](std::size_t offset,
                                                                     std::span<std::byte> part) {
        control::Message message;
        control::State& wanted = *message.mutable_fetch() = encode(tensor);
        wanted.set_offset(offset);
        wanted.set_size(part.size());
        responder.reply(std::move(message));
        exchange->read(0, part);
      };
      if (!restored.empty() && restored[tensor.key.parameter] && tensor.key.kind != StateKey::Kind::gradient)
        return memory::ByteSource{fetch};
      fetch(0, {});  // Asking for nothing shows rank 0 that loading has not stalled.
      return otherwise(tensor);
    };
  }

  void carry_out(const control::Commands& given, const Responder& responder) {
    const auto invocation = std::make_shared<RemoteInvocation>(responder);
    *invocation->trace_context = {static_cast<TraceContext::Kind>(given.kind()), given.number(), given.tag()};
    invocation->lifetime = observer_->resume(*invocation->trace_context);
    if (given.has_failed())
      invocation->fail(std::make_exception_ptr(Cancelled{"the job has failed on another rank"}));

    Parts parts;
    for (const control::Part& encoded : given.parts()) {
      Part part{programs_.at(encoded.program()), encoded.micro_batch(), {}, encoded.is_turned()};
      for (const std::uint64_t offset : encoded.offsets()) part.offsets.emplace_back(offset);
      parts.push_back(std::make_shared<const Part>(std::move(part)));
    }
    actors::Completion completion;
    if (invocation->trace_context->trace_level.timed)
      completion = actors::make_completion([=, this, trace_context = invocation->trace_context] {
        send_spans(*trace_context, parts, responder);
      });
    const auto batch =
        std::make_shared<const InFlightBatch>(InFlightBatch{invocation, given.slot(), std::move(completion)});

    Commands commands;
    for (auto command = given.commands().begin(); command != given.commands().end(); command += 4) {
      commands.commands.push_back({command[0], static_cast<Command::Kind>(command[1]),
                                   static_cast<int>(command[2]), parts[command[3]], batch});
    }
    workers_.send(worker_messages::Run{given.stage(), std::move(commands)});
  }

  void send_spans(const TraceContext& trace_context, const Parts& parts, const Responder& responder) {
    std::map<std::pair<const Program*, std::int64_t>, int> places;
    for (int place = 0; const auto& part : parts) places[{part->program.get(), part->micro_batch}] = place++;
    control::Message message;
    control::Spans& spans = *message.mutable_spans();
    const std::lock_guard lock{spans_mutex_};
    for (const Span& span : spans_[&trace_context]) {
      control::Span& encoded = *spans.add_spans();
      encoded.set_part(places.at({span.program.get(), span.micro_batch}));
      encoded.set_kind(static_cast<int>(span.kind));
      encoded.set_index(span.index);
      encoded.set_start(encode(span.interval.start));
      encoded.set_end(encode(span.interval.end));
      for (const Span::Node& node : span.nodes) {
        encoded.add_nodes(node.origin);
        encoded.add_nodes(encode(node.start));
      }
    }
    spans_.erase(&trace_context);
    responder.reply(std::move(message));
  }

  void download(const StateTensor& tensor, const Responder& responder) {
    const auto sink = [exchange = channel_.exchange()](std::size_t /*offset*/,
                                                       std::span<const std::byte> part) {
      exchange->write(0, part);
    };
    workers_.send(stage_messages::Download{tensor, sink, responder.completion});
  }

  void migrate(const control::Migrate& encoded) {
    const auto sizes = std::make_shared<std::vector<DetachedState>>();
    for (const control::DetachedState& state : encoded.detached()) sizes->push_back(decode(state));
    worker_messages::Migrate migration{sizes, decode(encoded.plan())};
    for (const control::State& tensor : encoded.state()) migration.state.insert(decode(tensor));
    workers_.send(std::move(migration));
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
    if (received && is_leave(received->message)) return;
    if (received) follower.obey(received->message);
    if (!has_asked && should_stop && should_stop()) {
      channel.post(0, message_with(control::STOP));
      has_asked = true;
    }
  }
}

}  // namespace troupe::pipeline
