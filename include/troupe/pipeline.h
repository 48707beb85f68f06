#pragma once

#include <chrono>
#include <exception>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "troupe/dataset.h"
#include "troupe/pipeline_options.h"
#include "troupe/plan_summary.h"
#include "troupe/statistics.h"
#include "troupe/tensor.h"

namespace troupe {

class Model;

struct RequestOptions {
  /// A stop request ends the request with Cancelled, unless it finishes first.
  std::stop_token cancellation;

  /// Work that has not begun by then is skipped, and the request ends with DeadlineExceeded.
  std::optional<std::chrono::steady_clock::time_point> deadline;

  std::string tag;  ///< Names the request in profiles and traces.

  /// The caller's own memory, on the host or a GPU, for some of the outputs. Others get new host tensors. One
  /// on the GPU that computes its output is filled there; see Pipeline::output_devices.
  Tensors outputs;
};

/// Hears how Pipeline::run is going. Each function that is set is called, one at a time.
struct RunListener {
  std::function<void(const PlanSummary&)> planned;
  std::function<void(std::int64_t finished, std::int64_t micro_batch_count)> progressed;
  std::function<void(const std::string& line)> rebalanced;
};

struct RunResult {
  std::vector<std::pair<std::string, TensorType>> outputs;
  double seconds = 0;  ///< Without planning and loading.
};

/// A model that serves requests as a pipeline over several devices. Any thread may call it.
///
/// The cuts are chosen for the first inputs that it sees, enlarged to the options' maximum shapes. A request
/// that is refused or cancelled, or in which a custom stage throws, ends alone; a device's failure ends all
/// requests, present and future.
class Pipeline {
 public:
  /// Gets an error or the outputs, exactly once, on a thread of the pipeline's. It may submit.
  using Callback = std::function<void(std::exception_ptr error, Tensors outputs)>;

  /// Throws Refusal for a file or devices that cannot be used.
  explicit Pipeline(const std::filesystem::path& onnx_file, PipelineOptions options = {});

  /// Also throws Refusal, naming the stage, for wrong wiring, types or shapes.
  explicit Pipeline(const Model& model, PipelineOptions options = {});

  /// For the options' ranks other than 0, while that one has a Pipeline of the same arguments. These run this
  /// rank's stages until it is destroyed, and leave it to rank 0 to report errors. They throw Refusal if the
  /// ranks disagree.
  static void follow(const std::filesystem::path& onnx_file, const PipelineOptions& options);
  static void follow(const Model& model, const PipelineOptions& options);

  /// Plans for one request, of any size, and streams its outputs to an .npz, .safetensors or .npy file. Other
  /// ranks `follow` it as they would a Pipeline.
  static RunResult run(const Model& model, const Dataset& inputs, const std::filesystem::path& output_file,
                       const PipelineOptions& options = {}, const RunListener& listener = {});

  /// Cancels unfinished requests, and waits for their callbacks.
  ~Pipeline();

  Pipeline(Pipeline&&) noexcept;
  Pipeline& operator=(Pipeline&&) noexcept;

  /// Loads the weights and compiles for inputs like these now, which the first such request would otherwise
  /// wait for. Throws Refusal if they do not fit.
  void prepare(const Tensors& example);

  /// Waits only for the first plan, and while 64 requests are in flight. One of a new shape is compiled on a
  /// thread of the pipeline's, and later ones may pass it, unless the model has custom stages. The inputs
  /// must not change until the request has ended.
  std::future<Tensors> submit(const Tensors& inputs, RequestOptions options = {});
  void submit(const Tensors& inputs, Callback callback, RequestOptions options = {});

  /// As `submit`, but it never waits. A thread of the pipeline's waits in its place,
  /// and takes such requests in their order. Nothing bounds how many wait for it.
  void post(Tensors inputs, Callback callback, RequestOptions options = {});

  /// Finishes the requests that it has, with their callbacks, writes the options' files, and frees the
  /// devices. From its start, a new request throws Cancelled. A callback may not call it.
  void close();

  /// Returns while the pipeline goes over to these devices. Throws Refusal, and the plan stays, if it cannot.
  void set_devices(std::vector<Device> devices);

  /// Where the latest shapes' outputs are computed, but for empty ones. It is empty until there is a plan.
  std::map<std::string, Device> output_devices() const;

  /// As of the latest micro-batch to finish. It waits for no request, and is empty until there is a plan.
  std::vector<StageStatistics> statistics() const;

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace troupe
