#include "troupe/pipeline.h"

#include <set>

#include "actors/slots.h"
#include "base/log.h"
#include "graph/onnx/onnx.h"
#include "memory/cuda/gpus.h"
#include "memory/devices.h"
#include "pipeline/api/assembly.h"
#include "pipeline/api/callbacks.h"
#include "pipeline/api/membership.h"
#include "pipeline/api/results.h"
#include "pipeline/api/statistics.h"
#include "pipeline/report/observation_files.h"
#include "pipeline/run/server.h"
#include "pipeline/train/job_files.h"
#include "troupe/ranks.h"

namespace troupe {
namespace {

constexpr int requests_in_flight_max = 64;

bool is_on_gpu(const Tensor& tensor) { return tensor.device().kind != DeviceKind::host; }

Tensor borrowed(const Tensor& tensor) {
  return Tensor::borrow(tensor.type(), tensor.bytes().data(), tensor.device(), tensor.stream());
}

/// Those on a GPU are borrowed, and come to the host only if they are read.
io::StoredTensors readable(const Tensors& tensors) {
  io::StoredTensors stored;
  for (const auto& [name, tensor] : tensors) {
    const auto download = [whole = borrowed(tensor)](std::size_t offset, std::span<std::byte> part) {
      const TensorType type{ElementType::uint8, {std::ssize(part)}};
      Tensor::borrow(type, whole.bytes().data() + offset, whole.device(), whole.stream())
          .copy_to(Tensor::borrow(type, part.data()));
    };
    stored.emplace(name, is_on_gpu(tensor) ? io::StoredTensor{tensor.type(), download} : io::stored(tensor));
  }
  return stored;
}

/// Borrows those on a GPU, once their streams have done the work that they hold.
Tensors ready_on_gpus(const Tensors& tensors) {
  Tensors ready;
  std::set<std::pair<int, void*>> streams;
  for (const auto& [name, tensor] : tensors) {
    if (!is_on_gpu(tensor)) continue;
    ready.emplace(name, borrowed(tensor));
    std::byte* data = tensor.bytes().data();
    if (data != nullptr && streams.emplace(tensor.device().ordinal, tensor.stream()).second)
      memory::cuda::copy_after(tensor.device().ordinal, tensor.stream(), data, data, 0);
  }
  return ready;
}

PipelineOptions with_devices(PipelineOptions options, const api::Membership& membership) {
  options.devices = membership.or_default(std::move(options.devices));
  return options;
}

void follow_serving(const std::shared_ptr<const graph::Model>& model, const PipelineOptions& options) {
  api::Membership{api::Membership::Part::follower, *model, options, nullptr}.follow(
      pipeline::serving_role(model, options));
}

}  // namespace

class Pipeline::Implementation {
 public:
  Implementation(std::shared_ptr<const graph::Model> model, PipelineOptions options)
      : model_(std::move(model)),
        membership_(api::Membership::Part::leader, *model_, options, nullptr),
        files_(options.observation, "Serving"),
        server_(model_, with_devices(std::move(options), membership_), actors::threads(), {},
                membership_.peers()) {}

  /// A callback may be submitting, so the server goes only once callbacks know not to.
  ~Implementation() {
    callbacks_.post([this] { closing_ = true; });
    callbacks_.flush();
    try {
      const pipeline::Recording recording = server_.observer().recording();
      if (!recording.spans().empty()) files_.write(report(), recording);
    } catch (const std::exception& error) {
      log::warning("the trace or the page was not written: {}", error.what());
    }
  }

  void prepare(const Tensors& example) { server_.prepare(readable(example)); }

  void set_devices(std::vector<Device> devices) {
    server_.set_devices(membership_.or_default(std::move(devices)));
  }

  std::map<std::string, Device> output_devices() const { return server_.output_devices(); }

  std::vector<StageStatistics> statistics() const {
    return api::stage_statistics(server_.statistics(), *model_);
  }

  void submit(const Tensors& inputs, Callback callback, RequestOptions options) {
    const bool is_callback = pipeline::Callbacks::is_calling();
    if (is_callback && closing_) throw Cancelled{"the pipeline is shutting down"};
    const auto results = std::make_shared<api::Results>(options.outputs);
    const auto slot = std::make_shared<actors::Receipt>(is_callback ? slots_.borrow() : slots_.take());
    // Freeing GPU memory waits for the device, so a thread that drives one must never be the last owner.
    const auto lent = std::make_shared<Tensors>(inputs);
    const auto done = [this, slot, lent, results,
                       callback = std::move(callback)](const std::exception_ptr& error) {
      callbacks_.post([=] {
        slot->reset();
        lent->clear();
        results->deliver(error, callback);
      });
    };
    try {
      server_.submit(
          {.inputs = readable(inputs),
           .open_outputs = [results](const io::TensorTypes& types) { return results->open(types); },
           .done = done,
           .cancellation = std::move(options.cancellation),
           .tag = std::move(options.tag),
           .deadline = options.deadline,
           .gpu_inputs = ready_on_gpus(inputs),
           .gpu_outputs = ready_on_gpus(options.outputs)});
    } catch (...) {
      done(std::current_exception());
    }
  }

 private:
  pipeline::Report report() const {
    pipeline::Report report{*model_, server_.fit(), server_.state(), 1};
    report.measured = {.rebalances = server_.statistics().rebalances};
    return report;
  }

  std::shared_ptr<const graph::Model> model_;
  api::Membership membership_;
  pipeline::ObservationFiles files_;
  actors::Slots slots_{requests_in_flight_max};
  std::atomic<bool> closing_ = false;
  pipeline::Callbacks callbacks_;
  pipeline::Server server_;
};

Pipeline::Pipeline(const std::filesystem::path& onnx_file, PipelineOptions options) {
  pipeline::JobFiles{}.reads_models({&onnx_file, 1}).writes(options.observation).check();
  implementation_ = std::make_unique<Implementation>(graph::load_onnx(onnx_file), std::move(options));
}

Pipeline::Pipeline(const Model& model, PipelineOptions options) {
  const auto assembly = std::make_shared<const api::Assembly>(*model.definition_, false);
  assembly->check(options, api::Membership::is_shared(options)
                               ? options.ranks->count()
                               : memory::resolve_devices(options.devices, true).size());
  implementation_ = std::make_unique<Implementation>(assembly, std::move(options));
}

void Pipeline::follow(const std::filesystem::path& onnx_file, const PipelineOptions& options) {
  follow_serving(graph::load_onnx(onnx_file), options);
}

void Pipeline::follow(const Model& model, const PipelineOptions& options) {
  follow_serving(std::make_shared<const api::Assembly>(*model.definition_, false), options);
}

Pipeline::~Pipeline() = default;
Pipeline::Pipeline(Pipeline&&) noexcept = default;
Pipeline& Pipeline::operator=(Pipeline&&) noexcept = default;

void Pipeline::prepare(const Tensors& example) { implementation_->prepare(example); }

std::future<Tensors> Pipeline::submit(const Tensors& inputs, RequestOptions options) {
  const auto promise = std::make_shared<std::promise<Tensors>>();
  std::future<Tensors> future = promise->get_future();
  const auto keep = [promise](const std::exception_ptr& error, Tensors outputs) {
    error ? promise->set_exception(error) : promise->set_value(std::move(outputs));
  };
  submit(inputs, keep, std::move(options));
  return future;
}

void Pipeline::submit(const Tensors& inputs, Callback callback, RequestOptions options) {
  implementation_->submit(inputs, std::move(callback), std::move(options));
}

void Pipeline::set_devices(std::vector<Device> devices) { implementation_->set_devices(std::move(devices)); }

std::map<std::string, Device> Pipeline::output_devices() const { return implementation_->output_devices(); }

std::vector<StageStatistics> Pipeline::statistics() const { return implementation_->statistics(); }

}  // namespace troupe
