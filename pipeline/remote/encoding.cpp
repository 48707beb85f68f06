#include "pipeline/remote/encoding.h"

#include "io/checksum.h"

namespace troupe::pipeline {
namespace {

using google::protobuf::RepeatedField;
using google::protobuf::RepeatedPtrField;

std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

void add_type(const TensorType& type, RepeatedField<std::int64_t>& numbers) {
  numbers.Add(static_cast<int>(type.element));
  numbers.Add(type.shape.begin(), type.shape.end());
}

TensorType type_in(const RepeatedField<std::int64_t>& numbers) {
  return {static_cast<ElementType>(numbers[0]), {numbers.begin() + 1, numbers.end()}};
}

void add_footprint(const memory::Footprint& footprint, RepeatedField<std::uint64_t>& numbers) {
  for (const memory::Use use : memory::all_uses) numbers.Add(footprint[use].count());
}

std::vector<memory::Footprint> footprints_in(const RepeatedField<std::uint64_t>& numbers) {
  std::vector<memory::Footprint> footprints(numbers.size() / memory::all_uses.size());
  for (auto number = numbers.begin(); memory::Footprint & footprint : footprints) {
    for (const memory::Use use : memory::all_uses) footprint[use] = Bytes{*number++};
  }
  return footprints;
}

void add_signature(const InputSignature& signature, RepeatedPtrField<control::Input>& inputs) {
  for (const auto& [name, type] : signature.types) {
    control::Input& input = *inputs.Add();
    input.set_name(name);
    add_type(type, *input.mutable_type());
    if (const auto known = signature.values.find(name); known != signature.values.end())
      input.set_value(known->second.bytes().data(), known->second.bytes().size());
  }
}

InputSignature signature_in(const RepeatedPtrField<control::Input>& inputs) {
  InputSignature signature;
  for (const control::Input& input : inputs) {
    const TensorType& type = signature.types[input.name()] = type_in(input.type());
    if (!input.has_value()) continue;
    const Tensor& value = signature.values[input.name()] = Tensor{type};
    std::ranges::copy(std::as_bytes(std::span{input.value()}), value.bytes().begin());
  }
  return signature;
}

}  // namespace

control::Message message_with(control::Note note) {
  control::Message message;
  message.set_note(note);
  return message;
}

std::int64_t encode(std::chrono::steady_clock::time_point time) { return time.time_since_epoch().count(); }

control::Failure encode(const std::exception_ptr& error) {
  control::Failure failure;
  failure.set_message(message_of(error));
  try {
    std::rethrow_exception(error);
  } catch (const Refusal&) {
    failure.set_kind(control::Failure::REFUSAL);
  } catch (const Cancelled&) {
    failure.set_kind(control::Failure::CANCELLED);
  } catch (const DeviceLost&) {
    failure.set_kind(control::Failure::DEVICE_LOST);
  } catch (const StageError&) {
    failure.set_kind(control::Failure::STAGE_ERROR);
  } catch (...) {
    failure.set_kind(control::Failure::ERROR);
  }
  return failure;
}

std::exception_ptr decode(const control::Failure& failure) {
  const std::string& message = failure.message();
  if (failure.kind() == control::Failure::REFUSAL) return std::make_exception_ptr(Refusal{message});
  if (failure.kind() == control::Failure::CANCELLED) return std::make_exception_ptr(Cancelled{message});
  if (failure.kind() == control::Failure::DEVICE_LOST) return std::make_exception_ptr(DeviceLost{message});
  if (failure.kind() == control::Failure::ERROR) return std::make_exception_ptr(Error{message});
  try {
    throw Error{message};  // It stands in for what the stage threw, which cannot travel.
  } catch (const Error&) {
    return std::make_exception_ptr(StageError{message});
  }
}

control::Device encode(const Device& device) {
  control::Device result;
  result.set_kind(static_cast<int>(device.kind));
  result.set_ordinal(device.ordinal);
  if (device.capacity) result.set_capacity(device.capacity->count());
  result.set_threads(device.threads);
  return result;
}

Device decode(const control::Device& device) {
  return {static_cast<DeviceKind>(device.kind()), device.ordinal(),
          device.has_capacity() ? std::optional{Bytes{device.capacity()}} : std::nullopt, device.threads()};
}

control::Plan encode(const Plan& plan) {
  // Naming every field makes a new one a compile error here.
  const auto& [devices, schedule, stages, slowdowns, link, update_factor] = plan;
  control::Plan result;
  for (const Device& device : devices) *result.add_devices() = encode(device);
  result.set_schedule_name(schedule.name);
  result.set_micro_batch_count(schedule.micro_batch_count);
  for (const int rank : schedule.rank_of_stage) result.add_rank_of_stage(rank);
  for (const std::vector<Action>& actions : schedule.actions) {
    for (const auto& [stage, pass, micro_batch] : actions) {
      for (const int number : {stage, static_cast<int>(pass), micro_batch}) result.add_actions(number);
    }
  }
  for (const auto& [first_node, recomputation] : stages) {
    result.add_first_nodes(first_node);
    result.add_recomputations(static_cast<int>(recomputation));
  }
  for (const double slowdown : slowdowns) result.add_slowdowns(slowdown);
  if (link) {
    result.add_link(link->bytes_per_second);
    result.add_link(link->latency_seconds);
  }
  result.set_update_factor(update_factor);
  return result;
}

Plan decode(const control::Plan& plan) {
  Plan result{.schedule = {plan.schedule_name(),
                           plan.micro_batch_count(),
                           {plan.rank_of_stage().begin(), plan.rank_of_stage().end()},
                           std::vector<std::vector<Action>>(plan.devices_size())},
              .slowdowns = {plan.slowdowns().begin(), plan.slowdowns().end()},
              .update_factor = plan.update_factor()};
  for (const control::Device& device : plan.devices()) result.devices.push_back(decode(device));
  for (auto action = plan.actions().begin(); action != plan.actions().end(); action += 3)
    result.schedule.actions[result.rank_of(*action)].push_back(
        {action[0], static_cast<Pass>(action[1]), action[2]});
  for (int stage = 0; stage < plan.first_nodes_size(); ++stage)
    result.stages.push_back(
        {plan.first_nodes(stage), static_cast<Recomputation>(plan.recomputations(stage))});
  if (!plan.link().empty()) result.link = {plan.link(0), plan.link(1)};
  return result;
}

control::CompileRequest encode(const CompileRequest& request) {
  control::CompileRequest result;
  add_signature(request.inputs, *result.mutable_inputs());
  if (request.evaluation) add_signature(*request.evaluation, *result.mutable_evaluation());
  result.set_count(request.count);
  result.set_is_alone(request.is_alone);
  result.set_precision(static_cast<int>(request.precision));
  for (const SharedProgram& program : request.programs) result.add_checksums(checksum_of(*program));
  return result;
}

CompileRequest decode(const control::CompileRequest& request) {
  return {signature_in(request.inputs()),
          request.evaluation().empty() ? std::nullopt : std::optional{signature_in(request.evaluation())},
          request.count(), static_cast<Precision>(request.precision()), request.is_alone()};
}

control::State encode(const StateTensor& tensor) {
  const auto& [kind, parameter, number] = tensor.key;
  control::State state;
  state.set_stage(tensor.stage);
  state.set_kind(static_cast<int>(kind));
  state.set_parameter(parameter);
  state.set_number(number);
  add_type(tensor.type, *state.mutable_type());
  return state;
}

StateTensor decode(const control::State& state) {
  return {state.stage(),
          {static_cast<StateKey::Kind>(state.kind()), state.parameter(), state.number()},
          type_in(state.type())};
}

control::Configure encode(const device_messages::Configure& configure) {
  control::Configure result;
  for (const memory::Footprint& arena : configure.arenas) add_footprint(arena, *result.mutable_arenas());
  for (const auto& [ends, largest] : configure.traffic) {
    result.add_traffic(ends.first);
    result.add_traffic(ends.second);
    result.add_traffic(largest.count());
  }
  return result;
}

device_messages::Configure decode(const control::Configure& configure) {
  device_messages::Configure result{.arenas = footprints_in(configure.arenas())};
  for (auto link = configure.traffic().begin(); link != configure.traffic().end(); link += 3)
    result.traffic[{static_cast<int>(link[0]), static_cast<int>(link[1])}] = Bytes{link[2]};
  return result;
}

control::DetachedState encode(const DetachedState& detached) {
  control::DetachedState result;
  result.set_stage(detached.stage);
  for (const auto& [key, piece] : detached.pieces)
    (*result.add_pieces() = encode(StateTensor{detached.stage, key})).set_size(piece.size.count());
  return result;
}

DetachedState decode(const control::DetachedState& detached) {
  DetachedState result{detached.stage()};
  for (const control::State& piece : detached.pieces())
    result.pieces[decode(piece).key].size = Bytes{piece.size()};
  return result;
}

control::Progress encode(const Progress& progress) {
  const auto& [worker, finished_count, doing] = progress;
  control::Progress result;
  result.set_worker(worker);
  result.set_finished_count(finished_count);
  result.set_doing(doing);
  return result;
}

Progress decode(const control::Progress& progress) {
  return {progress.worker(), progress.finished_count(), progress.doing()};
}

control::Report encode(const StageReport& report) {
  control::Report result;
  result.set_stage(report.stage);
  result.set_busy(report.busy.count());
  result.set_waiting(report.waiting.count());
  result.set_planned_seconds(report.planned_seconds);
  for (const memory::Footprint& footprint : {report.state, report.device_memory, report.device_peak})
    add_footprint(footprint, *result.mutable_footprints());
  result.set_queue_depth(report.queue_depth);
  for (const auto& [vendor, plain] : report.calls.by_kind) {
    result.add_vendor_calls(vendor);
    result.add_plain_calls(plain);
  }
  return result;
}

StageReport decode(const control::Report& report) {
  const std::vector<memory::Footprint> footprints = footprints_in(report.footprints());
  kernels::CallCounts calls;
  for (int kind = 0; kind < std::min(report.vendor_calls_size(), report.plain_calls_size()); ++kind)
    calls.by_kind.at(kind) = {report.vendor_calls(kind), report.plain_calls(kind)};
  return {{actors::Duration{report.busy()}, actors::Duration{report.waiting()}, report.planned_seconds()},
          report.stage(),
          footprints[0],
          footprints[1],
          footprints[2],
          report.queue_depth(),
          calls};
}

std::uint32_t checksum_of(const Program& program) {
  std::vector<std::int64_t> numbers;
  const auto add = [&](auto... values) { (numbers.push_back(static_cast<std::int64_t>(values)), ...); };
  for (const Block& block : program.blocks) add(block.stage, block.size.count());
  for (const auto& [stage, key, type] : program.state)
    add(stage, key.kind, key.parameter, type.bytes().count());
  for (const Task& task : program.tasks) {
    add(task.stage, task.instructions.size(), io::checksum_of(text_of(task.literals)));
    for (const Instruction& instruction : task.instructions)
      add(instruction.call.primitive.index(), instruction.output.index, instruction.output.offset);
  }
  for (const Transfer& transfer : program.transfers) {
    for (const Transfer::Piece& piece : transfer.pieces) add(transfer.from, transfer.to, piece.size.count());
  }
  return io::checksum_of(text_of(std::as_bytes(std::span{numbers})));
}

}  // namespace troupe::pipeline
