// cuDNN's limits on fused attention, and its arithmetic. As in cuDNN, the gradient trusts the forward result
// and its statistics.
#include "kernels/cuda/library_calls/attention.h"

#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/elements.h"
#include "cuda_double/cudnn.h"
#include "cuda_double/numbers.h"
#include "memory/cuda/runtime.h"

namespace troupe::kernels::cuda {
namespace {

using cuda_double::Machine;
using cuda_double::require;
using Role = FusedAttention::Role;

void check_limits(const FusedAttention& attention) {
  const Shape& queries = attention.tensors.at(Role::queries).operand.shape;
  const Shape& keys = attention.tensors.at(Role::keys).operand.shape;
  require(queries[1] % keys[1] == 0, "the heads of the keys do not divide those of the queries");
  require(attention.causal != FusedAttention::Corner::bottom_right || queries[2] <= keys[2],
          "a mask through the bottom right corner has more queries than keys");
  const bool has_bias = attention.tensors.contains(Role::bias);
  require(!has_bias || attention.causal != FusedAttention::Corner::bottom_right,
          "a mask through the bottom right corner has a bias");
  const bool sees_padding = !attention.causal || queries[2] > keys[2];
  require(!attention.is_gradient() || (queries[2] > 1 && (!sees_padding || keys[2] % 128 != 64)),
          "the gradient of attention can give NaN at those lengths");
  for (const auto& [role, tensor] : attention.tensors) {
    const Operand& operand = tensor.operand;
    require(operand.strides[3] == 1, "the rows of an operand of attention are not dense");
    if (role == Role::statistics) continue;
    if (role == Role::bias) {
      const Shape& shape = operand.shape;
      require((shape[0] == 1 || shape[0] == queries[0]) && (shape[1] == 1 || shape[1] == queries[1]) &&
                  shape[2] == queries[2] && shape[3] == keys[2],
              "a bias is broadcast along its queries or keys");
    } else {
      require(byte_width(operand.element) == 2 && operand.shape[3] % 8 == 0 && operand.shape[3] <= 256,
              "fused attention lacks that type or head size");
    }
    require(std::ranges::all_of(std::span{operand.strides}.first(3),
                                [](std::int64_t stride) { return stride > 0 && stride % 8 == 0; }),
            "the rows of an operand of attention are not aligned");
  }
}

/// One launch, with the sums for its outputs in double.
class Attending {
 public:
  Attending(FusedAttention attention, const Arguments& arguments) : attention_(std::move(attention)) {
    for (const auto& [role, tensor] : attention_.tensors) data_[role] = tensor.place.in(arguments);
  }

  void operator()() {
    for (std::int64_t batch = 0; batch < shape(Role::queries)[0]; ++batch) {
      for (std::int64_t head = 0; head < shape(Role::queries)[1]; ++head) {
        for (std::int64_t query = 0; query < shape(Role::queries)[2]; ++query) attend({batch, head, query});
      }
    }
    for (const auto& [role, sums] : std::exchange(sums_, {})) {
      for (const auto& [index, sum] : sums) numbers(role).set(index, sum);
    }
  }

 private:
  using Row = std::array<std::int64_t, 3>;

  void attend(const Row& query) {
    using enum Role;
    const std::int64_t key_count = shape(keys)[2];
    const std::int64_t diagonal =
        attention_.causal == FusedAttention::Corner::bottom_right ? key_count - shape(queries)[2] : 0;
    const auto key_row = [&](std::int64_t key) {
      return Row{query[0], query[1] / (shape(queries)[1] / shape(keys)[1]), key};
    };
    // In float32 and to the base 2, as on a GPU: a type's lowest number overflows, and a large one swamps the
    // rest.
    std::vector<float> scores(key_count, -INFINITY);
    for (std::int64_t key = 0; key < key_count && (!attention_.causal || key <= query[2] + diagonal); ++key)
      scores[key] = static_cast<float>(attention_.scale * dot(queries, query, keys, key_row(key)) +
                                       bias_at(query, key));
    const auto power = [](float score, float shift) {
      return std::exp2(score * std::numbers::log2e_v<float> - shift * std::numbers::log2e_v<float>);
    };
    const float peak = std::ranges::max(scores);
    double total = 0;
    for (const float score : scores) total += power(score, peak);
    const auto logarithm =
        static_cast<float>(attention_.is_gradient() ? numbers(statistics).get(start(statistics, query))
                                                    : peak + std::log(total));
    if (!attention_.is_gradient() && data_.contains(statistics))
      sums_[statistics][start(statistics, query)] = logarithm;
    const double mean = attention_.is_gradient() ? dot(result_gradient, query, result, query) : 0;
    for (std::int64_t number = 0; number < key_count; ++number) {
      const Row key = key_row(number);
      const double weight =
          attention_.is_gradient() ? power(scores[number], logarithm) : power(scores[number], peak) / total;
      if (!attention_.is_gradient()) {
        add(result, query, weight, values, key);
        continue;
      }
      const double slope = attention_.scale * weight * (dot(result_gradient, query, values, key) - mean);
      add(queries_gradient, query, slope, keys, key);
      add(keys_gradient, key, slope, queries, query);
      add(values_gradient, key, weight, result_gradient, query);
    }
  }

  double bias_at(Row query, std::int64_t key) const {
    if (!data_.contains(Role::bias)) return 0;
    for (const std::size_t axis : {0, 1}) query[axis] %= shape(Role::bias)[axis];
    return numbers(Role::bias).get(start(Role::bias, query) + key);
  }

  double dot(Role left, const Row& left_row, Role right, const Row& right_row) const {
    double sum = 0;
    for (std::int64_t i = 0; i < shape(left)[3]; ++i)
      sum += numbers(left).get(start(left, left_row) + i) * numbers(right).get(start(right, right_row) + i);
    return sum;
  }

  void add(Role target, const Row& target_row, double factor, Role source, const Row& source_row) {
    for (std::int64_t i = 0; i < shape(target)[3]; ++i)
      sums_[target][start(target, target_row) + i] +=
          factor * numbers(source).get(start(source, source_row) + i);
  }

  const Operand& operand(Role role) const { return attention_.tensors.at(role).operand; }
  const Shape& shape(Role role) const { return operand(role).shape; }
  cuda_double::Numbers numbers(Role role) const { return {operand(role).element, data_.at(role)}; }

  std::int64_t start(Role role, const Row& row) const {
    return std::inner_product(row.begin(), row.end(), operand(role).strides.begin(), std::int64_t{0});
  }

  FusedAttention attention_;
  std::map<Role, std::byte*> data_;
  std::map<Role, std::map<std::int64_t, double>> sums_;
};

struct LateAttention final : Kernel {
  LateAttention(const LibraryCall& library_call, cudaStream_t own_stream)
      : attention(library_call.core.call),
        output(library_call.core.call.output.bytes()),
        workspace(library_call.library_workspace),
        stream(own_stream) {}

  void launch(const Arguments& arguments) const override {
    const cudaError_t status = Machine::serve(cudaErrorUnknown, [&](Machine& machine) {
      machine.require_current(stream);
      std::vector<cuda_double::Region> regions{{arguments.output, output.count(), vector_alignment},
                                               {arguments.workspace, workspace.count(), memory::alignment}};
      for (const auto& [role, tensor] : attention.tensors) {
        cuda_double::require_aligned(tensor.place.in(arguments), vector_alignment);
        if (tensor.place.area == Place::Area::output) continue;
        std::int64_t count = 1;
        for (std::size_t axis = 0; axis < 4; ++axis)
          count += (tensor.operand.shape[axis] - 1) * tensor.operand.strides[axis];
        regions.push_back({tensor.place.in(arguments), count * byte_width(tensor.operand.element)});
      }
      machine.launch(stream, cuda_double::Call::attention, code, regions, Attending{attention, arguments});
    });
    memory::cuda::check(status, "attend");
  }

  FusedAttention attention;
  Bytes output;
  Bytes workspace;
  cudaStream_t stream;
  std::size_t code = 0;
};

}  // namespace
}  // namespace troupe::kernels::cuda

namespace troupe::cuda_double {

std::unique_ptr<kernels::Kernel> plan_attention(const kernels::cuda::LibraryCall& library_call,
                                                cudaStream_t stream, std::size_t code) {
  auto kernel = std::make_unique<kernels::cuda::LateAttention>(library_call, stream);
  kernels::cuda::check_limits(kernel->attention);
  kernel->code = code;
  return kernel;
}

}  // namespace troupe::cuda_double
