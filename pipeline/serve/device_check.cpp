// Which devices there are, and whether their kernels and links work.

#include <numeric>

#include "base/table.h"
#include "base/text.h"
#include "graph/operations.h"
#include "kernels/check.h"
#include "memory/cuda/gpus.h"
#include "memory/devices.h"
#include "pipeline/job/devices_file.h"
#include "pipeline/serve/server.h"
#include "troupe/inspect.h"

namespace troupe {
namespace {

/// Node i turns x into 3x + i, so a hop that is missed, repeated or out of turn shows.
class Relay final : public graph::Model {
 public:
  explicit Relay(std::size_t length) {
    inputs = {{"sent", ElementType::uint32}};
    outputs = {"returned"};
    for (std::size_t index = 0; index < length; ++index) nodes.push_back({std::to_string(index), "Relay"});
  }

  graph::Graph lower(const graph::Binding& binding) const override {
    graph::Builder builder;
    graph::Value x = builder.input("sent", {ElementType::uint32, binding.shapes.at("sent")});
    for (graph::Origin index = 0; index < std::ssize(nodes); ++index) {
      builder.set_origin(index);
      x = x * 3 + index;
    }
    builder.graph().outputs = {{"returned", x.index()}};
    return std::move(builder).finish();
  }

  void check_weights() const override {}
};

/// Sends numbers along the devices and back again, changing them at each stop.
bool links_agree_with_host(std::vector<Device> devices) {
  for (Device& device : devices) device.capacity = 32_MiB;
  PipelineOptions options{.devices = devices, .micro_batches = 8};
  options.devices.insert(options.devices.end(), devices.rbegin(), devices.rend());
  const auto relay = std::make_shared<Relay>(options.devices.size());
  for (const graph::ModelNode& node : relay->nodes) options.cuts.push_back(node.name);

  // Rows of an odd size, and too large for NCCL to buffer.
  const Tensor sent{{ElementType::uint32, {8, 1'000'003}}};
  const std::span numbers = sent.values<std::uint32_t>();
  std::iota(numbers.begin(), numbers.end(), 0);
  const Tensor returned{sent.type()};
  const memory::ByteSink keep = io::sink_into(returned);
  std::promise<void> done;
  std::future<void> finished = done.get_future();
  pipeline::Server server{relay, std::move(options)};
  server.submit(
      {.inputs = {{"sent", io::stored(sent)}},
       .open_outputs =
           [&](const io::TensorTypes& /*types*/) { return pipeline::OutputSinks{{"returned", keep}}; },
       .done =
           [&](const std::exception_ptr& error) { error ? done.set_exception(error) : done.set_value(); }});
  finished.get();

  for (std::uint32_t index = 0; index < relay->nodes.size(); ++index) {
    for (std::uint32_t& number : numbers) number = number * 3 + index;
  }
  return std::ranges::equal(numbers, returned.values<std::uint32_t>());
}

bool kernels_agree_with_host(const Device& device, const std::function<void(const std::string&)>& say) {
  const std::vector<kernels::CheckOutcome> outcomes = kernels::check_kernels(*memory::open_backend(device));
  std::size_t passed = 0;
  for (const auto& [name, failure] : outcomes) {
    if (failure.empty()) {
      ++passed;
    } else {
      say(fmt::format("FAILED on {}: {}: {}", to_string(device), name, failure));
    }
  }
  say(fmt::format("{}: {} of {} kernel cases agree with the host", to_string(device), passed,
                  outcomes.size()));
  return passed == outcomes.size();
}

}  // namespace

DeviceSummary inspect_devices(const PipelineOptions& options) {
  DeviceSummary summary{memory::resolve_devices(pipeline::listed_devices(options), true)};
  for (const Device& device : summary.devices) {
    summary.descriptions.push_back(device.kind == DeviceKind::host
                                       ? counted(device.threads, "thread")
                                       : memory::cuda::describe_gpu(device.ordinal).name);
  }
  if (const auto gpus = memory::cuda::count_gpus(); gpus.count == 0) summary.why_no_gpu = gpus.reason;
  return summary;
}

std::string to_string(const DeviceSummary& summary) {
  Table table{"lrl"};
  table.add({"device", "capacity", "description"});
  for (auto description = summary.descriptions.begin(); const Device& device : summary.devices)
    table.add({to_string(device), to_string(*device.capacity), *description++});
  return table.text();
}

bool check_devices(std::vector<Device> devices, const std::function<void(const std::string&)>& say) {
  for (Device& device : devices) device.capacity.reset();
  devices = memory::resolve_devices(std::move(devices), true);
  bool kernels_pass = true;
  std::set<std::string> checked;
  for (const Device& device : devices) {
    if (checked.insert(to_string(device)).second) kernels_pass &= kernels_agree_with_host(device, say);
  }
  const bool links_pass = links_agree_with_host(devices);
  say(links_pass ? "The links carry numbers there and back unharmed"
                 : "FAILED: the links changed the numbers that they carried");
  return kernels_pass && links_pass;
}

}  // namespace troupe
