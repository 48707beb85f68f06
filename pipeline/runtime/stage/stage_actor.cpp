#include "pipeline/runtime/stage/stage_actor.h"

#include <fmt/format.h>

#include <memory>

#include "memory/cuda/fast_paths.h"
#include "pipeline/runtime/stage/borrowing.h"

namespace troupe::pipeline {
namespace {

/// Whether it takes less time than waking its host stream's worker would.
bool is_brief(const Task& task) {
  constexpr double brief_seconds_max = 20e-6;
  return Speed::of({.threads = 1}).seconds(task.cost) <= brief_seconds_max &&
         std::ranges::none_of(task.instructions,
                              [](const Instruction& one) { return one.call.routine != nullptr; });
}

}  // namespace

void StageActor::receive(Commands& commands) {
  Works works = device_.work_cache().works_for(stage_, std::move(commands.commands));
  const auto now = std::chrono::steady_clock::now();
  for (const std::shared_ptr<Work>& work : works) {
    const Command& command = work->command;
    const bool is_task = command.kind == Command::Kind::run;
    if (!std::exchange(work->is_reusable, true)) is_task ? prepare_task(*work) : prepare_transfer(*work);
    if (is_task) {
      work->received = now;
      ++queue_depth_;
      if (is_gpu()) calls_ += executor_of(command).calls_of(command.index);
    }
    if (tracer_.follows(command)) tracer_.follow(launcher(command), *work);
  }
  device_.send(device_messages::Issue{std::move(works)});
}

void StageActor::prepare_task(Work& work) {
  const Part& part = *work.command.part;
  const Task& task = work.command.task();
  const auto bytes_of = [&, arena = share().arena.data()](int block) {
    return std::span{arena + part.offsets[block].count(), part.program->blocks[block].size.count()};
  };
  work.accesses.reads.reserve(task.blocks_read.size());
  work.accesses.writes.reserve(task.blocks_written.size() + 1);
  for (const int block : task.blocks_read) work.accesses.reads.emplace_back(bytes_of(block));
  for (const int block : task.blocks_written) work.accesses.writes.emplace_back(bytes_of(block));
  if (task.pass) {
    work.accesses.writes.push_back(state_token());
  } else {
    for (const auto& [start, size] : part.program->state_touched_by(task))
      work.accesses.writes.emplace_back(executor_of(work.command).address(start, part, nullptr),
                                        size.count());
  }

  work.action = [this, runs_anywhere = !is_gpu() && is_brief(task)](memory::Stream& stream,
                                                                    const Command& command) {
    executor_of(command).copy_literals(stream, command.index, *command.part, share().arena.data());
    const auto all = [this, &command] { launch(command, {0, command.task().instructions.size()}); };
    runs_anywhere ? stream.notify(all) : stream.submit(all);
  };
  if (cuda_graphs_ && CudaGraphCache::suits(task)) work.action = replaying(work.command);
  work.finished = [this](const Work& done, Interval interval) {
    const Command& command = done.command;
    if (!command.batch->invocation->has_failed())
      stopwatch_.note(done.received, interval,
                      environment_.plan.speed_of(stage_).seconds(command.task().cost));
    --queue_depth_;
    if (!command.task().pass && command.task().bucket == 0) command.batch->invocation->passes_ended();
    check(*fault_of(command), command);
  };
}

template <class Launches>
void StageActor::attempt(const Command& command, const Launches& launches) {
  try {
    if (!command.batch->invocation->has_failed()) launches();
  } catch (const StageError&) {
    command.batch->invocation->fail(std::current_exception());
  } catch (...) {
    const std::string where =
        fmt::format("{} on {}, action {}", name(), device_.name(), command.label().name);
    supervisor_(with_context(std::current_exception(), where));
  }
}

void StageActor::launch(const Command& command, InstructionRange range) {
  attempt(command, [&] {
    executor_of(command).launch(command.index, *command.part, share().arena.data(), fault_of(command), range,
                                is_gpu() ? std::vector<BorrowedInput>{} : borrowed_inputs(command),
                                command.batch->invocation->spare_thread());
  });
}

Work::LaunchInParts StageActor::replaying(const Command& command) {
  const Executor& executor = executor_of(command);
  std::byte* arena = share().arena.data();
  CudaGraphCache::Occurrence own{command.task(), executor, *command.part, arena};
  return {[this, &executor, arena, &command, occurrence = std::move(own)](memory::Stream& stream) mutable {
    if (occurrence.fault) occurrence.fault = fault_of(command);
    // These transfers come earlier in the global order, so they end without this task.
    const StreamQueue& transfers = device_.resources().transfer;
    if (transfers.finished_count() < transfers.begun_count() && cuda_graphs_->will_capture(occurrence))
      return false;
    executor.copy_literals(stream, command.index, *command.part, arena);
    const auto enqueue = [&] {
      executor.launch(command.index, *command.part, arena, fault_of(command),
                      {0, command.task().instructions.size()});
    };
    attempt(command, [&] { cuda_graphs_->launch(occurrence, stream, enqueue); });
    return true;
  }};
}

WorkTracer::Launcher StageActor::launcher(const Command& command) {
  return {&executor_of(command), share().arena.data(),
          [this, &command](InstructionRange range) { launch(command, range); }};
}

void StageActor::check(kernels::Fault& fault, const Command& command) const {
  if (fault.raised == 0) return;
  const kernels::Fault raised = std::exchange(fault, {});
  const bool is_loss = command.part->program->tasks_of_stage[stage_].size() > 1 &&
                       raised.tag + 1 == std::ssize(environment_.model.nodes);
  command.batch->invocation->fail(std::make_exception_ptr(Refusal{
      fmt::format("the index {} is out of range for {} entries, in {}{} on {}, micro-batch {}; check "
                  "the data's token ids and labels",
                  raised.index, raised.size, is_loss ? "the loss or " : "",
                  describe_node(environment_.model, raised.tag), name(), command.part->micro_batch)}));
}

void StageActor::prepare_transfer(Work& work) {
  const Command& command = work.command;
  const Executor& executor = executor_of(command);
  const Transfer& transfer = command.transfer();
  const bool sends = command.kind == Command::Kind::send;

  links::Message message;
  for (const Transfer::Piece& piece : transfer.pieces) {
    const Location& location = sends ? piece.source : piece.destination;
    const std::span bytes{executor.address(location, *command.part, share().arena.data()),
                          piece.size.count()};
    if (std::byte* callers = command.resident(piece)) {
      (sends ? message.resident_sources : message.resident_targets).push_back(bytes);
      (sends ? message.resident_targets : message.resident_sources).emplace_back(callers, bytes.size());
    } else {
      message.pieces.push_back(bytes);
    }
    auto& accesses = sends ? work.accesses.reads : work.accesses.writes;
    accesses.emplace_back(bytes);
    if (command.part->program->holds_up_passes(location)) accesses.push_back(state_token());
  }
  const auto [from, to] = environment_.worker_map.ends_of(transfer);
  if (transfer.from == caller && !is_gpu() &&
      environment_.worker_map.is_here(environment_.worker_map.of_stage(from)))
    copy_only_unborrowed(command, message);
  if (sends) {
    work.action = Work::Send{environment_.worker_map.of_stage(to), std::move(message)};
  } else {
    work.action = Work::Receive{environment_.worker_map.of_stage(from), std::move(message)};
  }
}

/// "stage 1", or with the user's own stages in it, "stage 1: decoder, head".
std::string StageActor::category() const {
  std::vector<std::string_view> names;
  const graph::Origin end = environment_.plan.end_of(stage_, environment_.model.nodes.size());
  for (graph::Origin origin = environment_.plan.stages[stage_].first_node; origin < end; ++origin) {
    const std::string& own = environment_.model.nodes[origin].stage_name;
    if (!own.empty() && (names.empty() || names.back() != own)) names.push_back(own);
  }
  return names.empty() ? name() : fmt::format("{}: {}", name(), fmt::join(names, ", "));
}

void StageActor::receive(stage_messages::Load& load) {
  std::optional<trace::Range> range;
  if (environment_.observer.annotates()) {
    trace::name_stage(stage_, category());
    range.emplace(trace::Label{fmt::format("{} load", stage_), trace::Activity::load, stage_});
  }
  if (load.only_adds) return add_executors(load.programs);
  device_.work_cache().clear();
  DeviceActor::Resources& resources = device_.resources();
  if (!faults_) {
    faults_ = resources.backend->allocate_staging(Bytes{sizeof(kernels::Fault)} * environment_.in_flight_max);
    std::uninitialized_value_construct_n(reinterpret_cast<kernels::Fault*>(faults_.get()),
                                         environment_.in_flight_max);
  }
  const std::set kept(load.programs.begin(), load.programs.end());
  const bool drops_any =
      std::erase_if(executors_, [&](const auto& entry) { return !kept.contains(entry.first); }) > 0;
  // A graph knows its task and its memory by their addresses.
  const bool has_moved = std::exchange(captured_arena_, share().arena.data()) != share().arena.data();
  if (is_gpu() && memory::cuda::uses_fast_paths() && (!cuda_graphs_ || drops_any || has_moved))
    cuda_graphs_.emplace();
  settle_state(load);
  add_executors(load.programs);
  resources.compute.stream().synchronize();
}

void StageActor::add_executors(const std::vector<SharedProgram>& programs) {
  const Executor::Tools tools{environment_.model, *device_.resources().backend, *device_.resources().library};
  for (const SharedProgram& program : programs) {
    if (executors_.contains(program)) continue;
    auto executor = std::make_unique<const Executor>(program, stage_, state_, tools);
    const std::lock_guard lock{executors_mutex_};
    executors_.emplace(program, std::move(executor));
  }
}

/// Reads in what is missing, and puts each tensor into the order that suits all the programs.
void StageActor::settle_state(const stage_messages::Load& load) {
  Packings packings = is_gpu() ? Packings{} : choose_packings(load.programs, stage_);
  for (const SharedProgram& program : load.programs) {
    for (const StateTensor& tensor : program->state) {
      if (tensor.stage != stage_) continue;
      if (!state_.contains(tensor.key)) load_state(tensor, load.source);
      auto& [buffer, packing] = state_.at(tensor.key);
      if (repack(buffer.data(), packing, packings[tensor.key])) executors_.clear();
    }
  }
}

void StageActor::load_state(const StateTensor& tensor, const StateSource& source) {
  const Bytes size = tensor.type.bytes();
  const memory::Buffer& buffer = state_[tensor.key].buffer =
      share().allocator.allocate({tensor.key.use(), memory::aligned(size)});
  state_footprint_[tensor.key.use()] += buffer.size();
  // No page is read before it is written, and a host lends its memory only then.
  if (tensor.key.kind == StateKey::Kind::pages) return;
  if (const memory::ByteSource read = source(tensor)) {
    device_.resources().backend->upload(buffer.bytes().first(size.count()), read);
  } else {
    device_.resources().compute.stream().fill_zero(buffer.data(), size.count());
  }
}

void StageActor::receive(stage_messages::Download& download) {
  auto& [buffer, packing] = state_.at(download.tensor.key);
  const Packing kept = packing;
  repack(buffer.data(), packing, std::nullopt);
  device_.resources().backend->download(buffer.bytes().first(download.tensor.type.bytes().count()),
                                        download.sink);
  repack(buffer.data(), packing, kept);
}

void StageActor::receive(stage_messages::Report& report) {
  const memory::Accountant& accountant = share().accountant;
  report.reply({stopwatch_.read(), stage_, state_footprint_, accountant.current(), accountant.peak(),
                queue_depth_, calls_});
}

void StageActor::receive(stage_messages::Detach& detach) {
  DetachedState detached{stage_};
  StateSizes sizes{stage_};
  for (auto& [key, held] : state_) {
    if (key.kind == StateKey::Kind::gradient) continue;  // Between steps they are all zeros.
    detached.pieces[key] = {sizes.sizes[key] = held.buffer.size(), std::move(held.buffer).release(),
                            held.packing};
  }
  detach.keep(std::move(detached));
  detach.reply(std::move(sizes));
}

void StageActor::receive(DetachedState& detached) {
  for (auto& [key, piece] : detached.pieces) {
    state_[key] = {share().allocator.adopt({key.use(), piece.size}, std::move(piece.memory)), piece.packing};
    state_footprint_[key.use()] += piece.size;
  }
}

void StageActor::receive(stage_messages::Unload& /*unload*/) {
  device_.work_cache().clear();
  cuda_graphs_.reset();
  executors_.clear();
  state_.clear();
  faults_.reset();
}

}  // namespace troupe::pipeline
