#include "pipeline/serve/request.h"

#include <utility>

#include "base/copy_bytes.h"
#include "troupe/error.h"

namespace troupe::pipeline {
namespace {

/// Repeats the last row, since zeros need not be valid input.
Tensor padded(const Tensor& tensor, std::int64_t rows) {
  const std::int64_t present = tensor.shape()[0];
  if (present == rows) return tensor;
  TensorType type = tensor.type();
  type.shape[0] = rows;
  Tensor result{type};
  for (std::int64_t row = 0; row < rows; ++row) {
    copy_bytes(tensor.rows(std::min(row, present - 1), 1).bytes(), result.rows(row, 1).bytes());
  }
  return result;
}

class RequestInvocation final : public Invocation {
 public:
  RequestInvocation(Request request, std::shared_ptr<const Executable> executable, const Plan* plan,
                    std::uint64_t seed)
      : request_(std::move(request)),
        executable_(std::move(executable)),
        batch_split_(executable_->batch_split),
        seed_(seed),
        on_cancellation_(request_.cancellation,
                         [this] { fail(std::make_exception_ptr(Cancelled{"the request was cancelled"})); }) {
    trace_context->tag = request_.tag;
    deadline = request_.deadline;
    io::TensorTypes types;
    for (const BatchSplit::Output& output : batch_split_.outputs) types[output.name] = output.type;
    sinks_ = request_.open_outputs(types);
    if (!request_.gpu_inputs.empty() || !request_.gpu_outputs.empty()) find_residents(plan);
  }

  std::byte* resident_input(std::int64_t micro_batch, const std::string& name) const override {
    const auto found = request_.gpu_inputs.find(name);
    if (found == request_.gpu_inputs.end()) return nullptr;
    return start_of(found->second, micro_batch, batch_split_.batch.has(name));
  }

  std::byte* resident_output(std::int64_t micro_batch, const std::string& name) const override {
    const auto found = request_.gpu_outputs.find(name);
    return found == request_.gpu_outputs.end() ? nullptr : start_of(found->second, micro_batch, true);
  }

  Tensor input(std::int64_t micro_batch, const std::string& name) override {
    if (name == graph::random_key_input) return random_key(seed_, 0, batch_split_.first_row(micro_batch));
    const io::StoredTensor& tensor = request_.inputs.at(name);
    if (!batch_split_.batch.has(name)) return io::load(tensor);
    return padded(io::load_rows(tensor, batch_split_.first_row(micro_batch), real_rows(micro_batch)),
                  planned_rows(micro_batch));
  }

  void output(std::int64_t micro_batch, const std::string& name, std::span<const std::byte> bytes) override {
    const BatchSplit::Output& output =
        *std::ranges::find(batch_split_.outputs, name, &BatchSplit::Output::name);
    const memory::ByteSink& sink = sinks_.at(name);
    if (output.axis) {
      const std::int64_t outer = element_count(std::span{output.type.shape}.first(*output.axis));
      const std::size_t row_bytes = bytes.size() / outer / planned_rows(micro_batch);
      for (std::int64_t index = 0; index < outer; ++index) {
        sink(
            (index * batch_split_.batch.rows + batch_split_.first_row(micro_batch)) * row_bytes,
            bytes.subspan(index * planned_rows(micro_batch) * row_bytes, real_rows(micro_batch) * row_bytes));
      }
    } else if (micro_batch == 0) {
      sink(0, bytes);
    }
    if (request_.progress && name == batch_split_.outputs.back().name)
      request_.progress(++finished_count_, batch_split_.count());
  }

  void finish(std::exception_ptr error) override { std::exchange(request_.done, nullptr)(std::move(error)); }

 private:
  std::byte* start_of(const Tensor& tensor, std::int64_t micro_batch, bool has_rows) const {
    const std::size_t row_bytes =
        has_rows && micro_batch > 0 ? tensor.bytes().size() / batch_split_.batch.rows : 0;
    return tensor.bytes().data() + batch_split_.first_row(micro_batch) * row_bytes;
  }

  /// Keeps the GPU tensors that their stages can copy in one piece for each micro-batch. The other inputs
  /// come to the host now, since later such a copy could queue up behind a transfer that waits for it.
  void find_residents(const Plan* plan) {
    const std::int64_t last = batch_split_.count() - 1;
    const bool is_padded = real_rows(last) != planned_rows(last);
    const auto is_at_its_stages = [&](const std::string& name, const Tensor& tensor, bool is_input) {
      return plan != nullptr && !is_padded &&
             std::ranges::all_of(executable_->stages_with(name, is_input), [&](int stage) {
               return plan->device_of(stage).kind == DeviceKind::cuda &&
                      plan->device_of(stage).ordinal == tensor.device().ordinal;
             });
    };
    std::erase_if(request_.gpu_inputs, [&](const auto& entry) {
      const auto input = request_.inputs.find(entry.first);
      if (input == request_.inputs.end()) return true;
      if (input->second.type == entry.second.type() && is_at_its_stages(entry.first, entry.second, true))
        return false;
      input->second = io::stored(io::load(input->second));
      return true;
    });
    std::erase_if(request_.gpu_outputs, [&](const auto& entry) {
      const auto axis = std::ranges::find(batch_split_.outputs, entry.first, &BatchSplit::Output::name)->axis;
      return (last > 0 && axis != 0) || !is_at_its_stages(entry.first, entry.second, false);
    });
  }

  std::int64_t planned_rows(std::int64_t micro_batch) const {
    return batch_split_.series[batch_split_.series_of(micro_batch)].rows;
  }

  std::int64_t real_rows(std::int64_t micro_batch) const {
    return std::min(planned_rows(micro_batch), batch_split_.batch.rows - batch_split_.first_row(micro_batch));
  }

  Request request_;
  std::shared_ptr<const Executable> executable_;
  const BatchSplit& batch_split_;
  std::uint64_t seed_;
  OutputSinks sinks_;
  std::int64_t finished_count_ = 0;
  std::stop_callback<std::function<void()>> on_cancellation_;
};

}  // namespace

std::shared_ptr<Invocation> make_request_invocation(Request request,
                                                    std::shared_ptr<const Executable> executable,
                                                    const Plan* plan, std::uint64_t seed) {
  return std::make_shared<RequestInvocation>(std::move(request), std::move(executable), plan, seed);
}

OutputSinks open_into(Tensors& outputs, const io::TensorTypes& types) {
  OutputSinks sinks;
  for (const auto& [name, type] : types) sinks[name] = io::sink_into(outputs[name] = Tensor{type});
  return sinks;
}

Request partial_round(Request request, std::function<void(Request)> resume) {
  const auto carried = std::make_shared<Tensors>();
  Request round = request;
  round.progress = nullptr;
  round.gpu_outputs.clear();
  round.open_outputs = [carried](const io::TensorTypes& types) { return open_into(*carried, types); };
  round.done = [carried, rest = std::move(request),
                resume = std::move(resume)](const std::exception_ptr& error) mutable {
    if (error) return rest.done(error);
    for (const auto& [name, tensor] : *carried) rest.inputs.emplace(name, io::stored(tensor));
    resume(std::move(rest));
  };
  return round;
}

}  // namespace troupe::pipeline
