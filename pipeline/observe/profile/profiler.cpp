#include "pipeline/observe/profile/profiler.h"

#include "base/copy_bytes.h"
#include "base/elements.h"
#include "base/errors.h"
#include "base/log.h"
#include "pipeline/compile/flow/batch_split.h"
#include "pipeline/compile/flow/splitting.h"
#include "pipeline/observe/profile/link_timer.h"
#include "pipeline/observe/profile/operation_timer.h"

namespace troupe::pipeline {
namespace {

/// From here on, time is in proportion to the rows.
constexpr double sample_seconds_enough = 1;

/// What to measure.
struct Workload {
  std::shared_ptr<const graph::Model> model;
  const io::StoredTensors& tensors;
  Batch batch;
  std::vector<std::int64_t> rows;  ///< Of the micro-batches, ascending.
  std::function<Dataflow(std::int64_t rows)> flow;

  /// Data with too few rows starts over.
  Tensor input(const std::string& name, std::int64_t count) const {
    if (name.starts_with(graph::loss_scale_input)) return Tensor::of<double>({}, {1});
    if (name == graph::random_key_input) return random_key(0, 0, 0);
    const io::StoredTensor& stored = tensors.at(name);
    if (!batch.has(name)) return io::load(stored);
    const Tensor first = io::load_rows(stored, 0, std::min(count, batch.rows));
    TensorType type = stored.type;
    type.shape[0] = count;
    Tensor all{type};
    for (std::span rest = all.bytes(); !rest.empty() && !first.bytes().empty();) {
      const std::size_t size = std::min(rest.size(), first.bytes().size());
      copy_bytes(first.bytes().first(size), rest);
      rest = rest.subspan(size);
    }
    return all;
  }
};

Profile::Sample measure_sample(const Workload& workload, std::int64_t rows, const Device& device) {
  const Dataflow flow = workload.flow(rows);
  const std::vector<double> seconds = time_operations(
      flow, *workload.model, [&](const std::string& name) { return workload.input(name, rows); }, device);
  Profile::Sample sample{rows};
  for (const NodeSizes& sizes : node_sizes(flow, device, workload.model->nodes.size()))
    sample.nodes.push_back({{}, sizes});
  for (auto taken = seconds.begin(); const Dataflow::Operation& operation : flow.operations)
    sample.nodes[operation.origin].timings[static_cast<int>(flow.phase_of(operation))] +=
        {*taken++, operation.cost.in_float32()};
  return sample;
}

Profile::Timing total_of(const Profile::Sample& sample) {
  Profile::Timing sum;
  for (const Phase phase : all_phases) sum += sample.total(phase);
  return sum;
}

void measure_peers(const Workload& workload, const std::vector<Device>& devices, Profile& profile) {
  const Profile::Sample& reference = profile.samples.back();
  std::vector<Device> seen{profile.device};
  for (const Device& device : devices) {
    if (std::ranges::any_of(seen, std::bind_front(is_same_hardware, device))) continue;
    seen.push_back(device);
    try {
      const Profile::Timing own = total_of(measure_sample(workload, reference.rows, device));
      if (const std::optional<double> factor = profile.factor_of(total_of(reference)))
        profile.peers.push_back({device, own.seconds / Speed::of(device).seconds(own.cost) / *factor});
    } catch (const Refusal& refusal) {
      log::warning("the speed of {} stays an estimate: {}", to_string(device), refusal.what());
    }
  }
}

void measure_links(const std::shared_ptr<const graph::Model>& model, const std::vector<Device>& devices,
                   Profile& profile) {
  for (std::size_t rank = 1; rank < devices.size(); ++rank) {
    const LinkSpeed link = time_link(model, devices[rank - 1], devices[rank]);
    const LinkSpeed slowest = profile.link.value_or(link);
    profile.link = {std::min(slowest.bytes_per_second, link.bytes_per_second),
                    std::max(slowest.latency_seconds, link.latency_seconds)};
  }
}

Measurements measure_workload(const Workload& workload, const std::vector<Device>& devices,
                              std::int64_t batch_rows) {
  workload.model->check_weights();
  Profile profile{*std::ranges::max_element(devices, {}, &Device::capacity)};
  for (const std::int64_t rows : workload.rows) {
    try {
      profile.samples.push_back(measure_sample(workload, rows, profile.device));
    } catch (const UnprovedSplit&) {
      if (profile.samples.empty() && rows == workload.rows.back()) throw;
      continue;
    } catch (const Refusal& refusal) {
      if (profile.samples.empty()) throw;
      log::warning("micro-batches of {} rows and more are not measured: {}", rows, refusal.what());
      break;
    }
    if (total_of(profile.samples.back()).seconds > sample_seconds_enough) break;
  }
  measure_peers(workload, devices, profile);
  measure_links(workload.model, devices, profile);
  std::vector<NodeSizes> sizes =
      node_sizes(workload.flow(batch_rows), profile.device, workload.model->nodes.size());
  return {std::move(profile), std::move(sizes)};
}

/// The given size of micro-batch, or else 1, 2, 4, ... rows, and all.
std::vector<std::int64_t> sizes_to_measure(const Batch& batch, std::int64_t rows, int micro_batches,
                                           bool splits) {
  if (batch.fixed_rows) return {*batch.fixed_rows};
  if (micro_batches > 0) return {divide_up<std::int64_t>(rows, micro_batches)};
  std::vector<std::int64_t> sizes;
  for (std::int64_t size = 1; splits && size < rows; size *= 2) sizes.push_back(size);
  sizes.push_back(rows);
  return sizes;
}

/// Adds the optimizer's step for each weight, at the node of its first use, with a learning rate of 0.
void add_updates(Dataflow& flow, const Optimizer& optimizer) {
  std::map<graph::ParameterIndex, std::pair<StateKey, TensorType>> gradients;
  for (int buffer = 0; buffer < std::ssize(flow.buffers); ++buffer) {
    const StateKey* key = flow.state(buffer);
    if (key == nullptr || key->kind != StateKey::Kind::gradient) continue;
    const std::pair gradient{*key, flow.buffers[buffer].type};
    auto& first = gradients.try_emplace(key->parameter, gradient).first->second;
    first = std::min(first, gradient);
  }
  const Tensor settings = update_settings({}, std::array{kernels::Update::Group{.epsilon = 1}});
  for (const auto& [parameter, gradient] : gradients) {
    const TensorType flat{gradient.second.element, {element_count(gradient.second.shape)}};
    if (flat.bytes() == Bytes{}) continue;
    kernels::Call call{kernels::Update{optimizer.rule}, {}, flat};
    std::vector<Dataflow::Access> inputs;
    const auto read = [&](Dataflow::Buffer buffer) {
      call.inputs.push_back(kernels::Operand::dense(buffer.type));
      inputs.push_back({static_cast<int>(flow.buffers.size())});
      flow.buffers.push_back(std::move(buffer));
    };
    read({flat, gradient.first});
    read({settings.type(), graph::Literal{settings}});
    for (int moment = 0; moment < optimizer.moment_count(); ++moment)
      read({flat, StateKey{StateKey::Kind::moment, parameter, moment}});
    flow.buffers.push_back({flat, StateKey{.parameter = parameter}});
    flow.operations.push_back({std::move(call), std::move(inputs), static_cast<int>(flow.buffers.size()) - 1,
                               gradient.first.number, true});
  }
}

}  // namespace

Measurements profile_inference(const std::shared_ptr<const graph::Model>& model,
                               const io::StoredTensors& inputs, const PipelineOptions& options) {
  const BatchSplitter splitter{*model, inputs, options};
  const BatchSplit whole = splitter.divide(splitter.choices().front()).first;
  const Batch& batch = whole.batch;
  // Each size is the largest of some split.
  std::map<std::int64_t, std::int64_t> counts{{whole.series.front().rows, whole.count()}};
  std::vector<std::int64_t> sizes;
  for (const std::int64_t rows :
       sizes_to_measure(batch, batch.rows, options.micro_batches, splitter.choices().size() > 1)) {
    const std::int64_t count = rows > 0 ? divide_up(batch.rows, rows) : 1;
    counts.try_emplace(sizes.emplace_back(batch.fixed_rows.value_or(divide_up(batch.rows, count))), count);
  }
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  const auto flow = [&](std::int64_t rows) {
    return std::move(splitter.divide(counts.at(rows)).second.front());
  };
  return measure_workload({model, inputs, batch, sizes, flow}, options.devices, whole.series.front().rows);
}

Measurements profile_training(const std::shared_ptr<const graph::Model>& model, const Objective& objective,
                              const Examples& examples, const TrainingChoices& choices) {
  const auto flow = [&](std::int64_t rows) {
    Dataflow result = objective.training_flow(examples, rows);
    add_updates(result, choices.optimizer);
    return result;
  };
  const Batch& batch = examples.batch;
  return measure_workload({model, examples.tensors, batch,
                           sizes_to_measure(batch, choices.batch_size, choices.micro_batches,
                                            objective.step_loss()->obstacle().empty()),
                           flow},
                          choices.devices, batch.fixed_rows.value_or(choices.batch_size));
}

}  // namespace troupe::pipeline
