#include "troupe/pipeline.h"

#include <set>
#include <thread>

#include "actors/slots.h"
#include "base/log.h"
#include "memory/cuda/gpus.h"
#include "model/composed_model.h"
#include "pipeline/job/job_context.h"
#include "pipeline/job/stage_statistics.h"
#include "pipeline/serve/front_end.h"
#include "pipeline/serve/results.h"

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

}  // namespace

class Pipeline::Implementation {
 public:
  Implementation(const Model& model, PipelineOptions options) : context_(model, std::move(options), nullptr) {
    watcher_ = context_.watch_devices(
        [this](std::vector<Device> devices) { server_.set_devices(std::move(devices)); });
  }

  /// A callback may be submitting, so the server goes only once callbacks know not to.
  ~Implementation() {
    stop_taking_requests();
    slots_.withdraw();
    posted_.flush();
    callbacks_.flush();
    try {
      write_observations();
    } catch (const std::exception& error) {
      log::warning("the report, the trace or the page was not written: {}", error.what());
    }
  }

  void prepare(const Tensors& example) {
    const actors::Completion slot = take_slot();  // So that `close` waits for it.
    load_for(example);
  }

  void submit(const Tensors& inputs, Callback callback, RequestOptions options) {
    start(take_slot(), inputs, std::move(callback), std::move(options));
  }

  void post(Tensors inputs, Callback callback, RequestOptions options) {
    const std::lock_guard lock{posting_mutex_};
    require_open();
    const auto request = std::make_shared<PostedRequest>();
    request->inputs = std::move(inputs);
    request->callback = std::move(callback);
    request->options = std::move(options);
    request->on_cancellation.emplace(request->options.cancellation, [this, &waiting = *request] {
      end_early(waiting, std::make_exception_ptr(Cancelled{"the request was cancelled"}));
    });
    posted_.post([this, request] {
      try {
        actors::Completion slot = request->is_taken ? nullptr : slots_.take();
        if (!request->is_taken.exchange(true))
          start(std::move(slot), std::exchange(request->inputs, {}), std::move(request->callback),
                std::move(request->options));
      } catch (const Cancelled&) {
        end_early(*request, std::current_exception());
      }
    });
  }

  void close() {
    if (pipeline::SerialQueue::is_current_thread())
      refuse("a callback cannot close a pipeline, which waits for callbacks");
    const std::lock_guard lock{closing_mutex_};
    stop_taking_requests();
    posted_.flush();
    slots_.withdraw();
    slots_.await_all();
    callbacks_.flush();
    watcher_ = {};
    server_.close();
    write_observations();
  }

  void set_devices(std::vector<Device> devices) {
    server_.set_devices(context_.membership.or_default(std::move(devices)));
  }

  std::map<std::string, Device> output_devices() const {
    std::map<std::string, Device> devices = server_.output_devices();
    std::erase_if(devices,
                  [](const auto& entry) { return entry.first.starts_with(modeling::row_count_prefix); });
    return devices;
  }

  std::vector<StageStatistics> statistics() const {
    return stage_statistics(server_.statistics(), *context_.model);
  }

 private:
  /// A request that has been posted. Whoever takes it first ends it: the thread that submits, or a
  /// cancellation.
  struct PostedRequest {
    Tensors inputs;
    Callback callback;
    RequestOptions options;
    std::atomic<bool> is_taken = false;
    std::optional<std::stop_callback<std::function<void()>>> on_cancellation;
  };

  void require_open() const {
    if (is_closing_) throw Cancelled{"the pipeline is shutting down"};
  }

  void stop_taking_requests() {
    const std::lock_guard lock{posting_mutex_};
    is_closing_ = true;
  }

  /// Slots come back through a callback's thread, so that cannot wait for one.
  actors::Completion take_slot() {
    require_open();
    return pipeline::SerialQueue::is_current_thread() ? slots_.borrow() : slots_.take();
  }

  void load_for(const Tensors& example) {
    const auto executable = server_.prepare(readable(example));
    const std::lock_guard lock{files_mutex_};
    context_.planner_io.write(context_.options, server_.fit().plan, *executable, *server_.deployment());
    owes_plan_ = false;
  }

  void start(actors::Completion taken, const Tensors& inputs, Callback callback, RequestOptions options) {
    const auto results = std::make_shared<pipeline::Results>(options.outputs);
    const auto slot = std::make_shared<actors::Completion>(std::move(taken));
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
      if (owes_plan_) load_for(inputs);
      front_end_.submit(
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

  void end_early(PostedRequest& request, const std::exception_ptr& error) {
    if (!request.is_taken.exchange(true))
      callbacks_.post([error, callback = std::move(request.callback)] { callback(error, {}); });
  }

  void write_observations() {
    std::optional<pipeline::ObservationFiles>& files = context_.observation_files;
    if (!files || !files->wants_any() || !server_.has_plan()) return;
    const pipeline::Statistics statistics = server_.statistics();
    pipeline::Report report = server_.report();
    // The last plan may not have come into force.
    if (*statistics.plan == report.fit.plan) {
      const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - started_;
      report.measure(seconds.count(), statistics.stages, statistics.rebalances);
    }
    files->write(report, server_.observer().recording());
    files.reset();
  }

  pipeline::JobContext context_;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  std::mutex files_mutex_;
  std::atomic<bool> owes_plan_ = context_.planner_io.writes_any();
  std::mutex closing_mutex_;
  std::mutex posting_mutex_;  ///< What is posted before the pipeline closes is also queued before.
  std::atomic<bool> is_closing_ = false;
  actors::Slots slots_{requests_in_flight_max};
  pipeline::SerialQueue callbacks_{"callbacks"};
  pipeline::SerialQueue posted_{"submitter"};
  pipeline::Server server_{context_.model, context_.options, actors::threads(), context_.planner_io.hints(),
                           context_.membership.peers()};
  pipeline::FrontEnd front_end_{server_, *context_.model};
  std::jthread watcher_;
};

Pipeline::Pipeline(const std::filesystem::path& onnx_file, PipelineOptions options)
    : Pipeline(Model{onnx_file, {.inference_only = true}}, std::move(options)) {}

Pipeline::Pipeline(const Model& model, PipelineOptions options)
    : implementation_(std::make_unique<Implementation>(model, std::move(options))) {}

void Pipeline::follow(const std::filesystem::path& onnx_file, const PipelineOptions& options) {
  follow(Model{onnx_file, {.inference_only = true}}, options);
}

void Pipeline::follow(const Model& model, const PipelineOptions& options) {
  pipeline::follow_inference(model, options, pipeline::serving_follower);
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

void Pipeline::post(Tensors inputs, Callback callback, RequestOptions options) {
  implementation_->post(std::move(inputs), std::move(callback), std::move(options));
}

void Pipeline::close() { implementation_->close(); }

void Pipeline::set_devices(std::vector<Device> devices) { implementation_->set_devices(std::move(devices)); }

std::map<std::string, Device> Pipeline::output_devices() const { return implementation_->output_devices(); }

std::vector<StageStatistics> Pipeline::statistics() const { return implementation_->statistics(); }

}  // namespace troupe
