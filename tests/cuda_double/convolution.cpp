// cuDNN's convolutions on dense tensors.
#include "kernels/cuda/library_calls/convolution.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/elements.h"
#include "cuda_double/cudnn.h"
#include "cuda_double/numbers.h"
#include "memory/cuda/runtime.h"

namespace troupe::cuda_double {
namespace {

using kernels::cuda::DirectConvolution;

struct ConvolutionProblem {
  enum Factor : std::size_t { image, weights, result };

  ConvolutionProblem(const DirectConvolution& given, bool tf32)
      : gives(given.pass == kernels::Convolution::Pass::forward          ? result
              : given.pass == kernels::Convolution::Pass::image_gradient ? image
                                                                         : weights),
        window(given.window),
        allows_tf32(tf32),
        types{given.image.type(), given.weights.type(), given.result.type()},
        places{given.image.place, given.weights.place, given.result.place} {}

  Factor gives;
  kernels::Window window;
  bool allows_tf32;
  std::array<TensorType, 3> types;
  std::array<kernels::Place, 3> places;

  const Shape& shape(Factor role) const { return types[role].shape; }
  std::int64_t groups() const { return shape(image)[1] / shape(weights)[1]; }

  void check() const {
    const std::size_t axes = window.padding_before.size();
    require(axes == 2 || axes == 3, "cuDNN convolves tensors of rank 4 or 5");
    for (const TensorType& type : types) {
      require(type.shape.size() == axes + 2, "a convolution's tensors differ in rank");
      require(element_count(type.shape) > 0, "a tensor for cuDNN is empty");
    }
    require(shape(image)[0] == shape(result)[0] && shape(weights)[0] == shape(result)[1] &&
                shape(weights)[1] * groups() == shape(image)[1] && shape(weights)[0] % groups() == 0,
            "a convolution's batches or channels disagree");
    for (std::size_t axis = 0; axis < axes; ++axis) {
      const std::int64_t travel = shape(image)[axis + 2] + 2 * window.padding_before[axis] -
                                  (shape(weights)[axis + 2] - 1) * window.dilations[axis] - 1;
      require(window.padding_before[axis] >= 0 && travel >= 0 &&
                  shape(result)[axis + 2] == 1 + travel / window.strides[axis],
              "a convolution's result has another size");
    }
  }

  std::int64_t plane(Factor role) const { return element_count(std::span{shape(role)}.subspan(2)); }

  /// The positions, within a plane of each tensor, that meet in a product.
  std::vector<std::array<std::int64_t, 3>> meetings() const {
    std::vector<std::array<std::int64_t, 3>> found{{0, 0, 0}};
    for (std::size_t axis = 0; axis < window.padding_before.size(); ++axis) {
      const auto [pixels, taps, spots] =
          std::array{shape(image)[axis + 2], shape(weights)[axis + 2], shape(result)[axis + 2]};
      for (const auto& outer : std::exchange(found, {})) {
        for (std::int64_t pair = 0; pair < spots * taps; ++pair) {
          const std::int64_t pixel = pair / taps * window.strides[axis] +
                                     pair % taps * window.dilations[axis] - window.padding_before[axis];
          if (pixel < 0 || pixel >= pixels) continue;
          found.push_back({outer[image] * pixels + pixel, outer[weights] * taps + pair % taps,
                           outer[result] * spots + pair / taps});
        }
      }
    }
    return found;
  }

  /// Each pass sums, for its own tensor, the products of the other two.
  void run(const std::array<const void*, 3>& data) const {
    const std::size_t first = (gives + 1) % 3;
    const std::size_t second = (gives + 2) % 3;
    const auto read = [&](std::size_t role) {
      return Numbers{types[role].element, data[role], allows_tf32}.first(element_count(types[role].shape));
    };
    const std::vector<double> left = read(first);
    const std::vector<double> right = read(second);
    std::vector<double> sums(element_count(shape(gives)));
    const auto offsets = meetings();
    const std::int64_t features = shape(weights)[0];
    const std::int64_t depth = shape(weights)[1];
    for (std::int64_t map = 0; map < shape(result)[0] * features; ++map) {
      const std::int64_t group = map / (features / groups());  // Counted through the batch.
      for (std::int64_t channel = 0; channel < depth; ++channel) {
        const std::array start{(group * depth + channel) * plane(image),
                               (map % features * depth + channel) * plane(weights), map * plane(result)};
        for (const auto& at : offsets) {
          sums[start[gives] + at[gives]] +=
              left[start[first] + at[first]] * right[start[second] + at[second]];
        }
      }
    }
    const Numbers output{types[gives].element, data[gives]};
    for (std::int64_t index = 0; index < std::ssize(sums); ++index) output.set(index, sums[index]);
  }
};

struct LateConvolution final : kernels::Kernel {
  LateConvolution(const kernels::cuda::LibraryCall& library_call, cudaStream_t own_stream,
                  std::size_t own_code)
      : problem(DirectConvolution{library_call.core.call}, library_call.core.call.allows_tf32),
        workspace(library_call.library_workspace),
        stream(own_stream),
        code(own_code) {}

  void launch(const kernels::Arguments& arguments) const override {
    std::array<const void*, 3> data{};
    std::ranges::transform(problem.places, data.begin(),
                           [&](kernels::Place place) { return place.in(arguments); });
    const auto operand = [&](std::size_t after_output) {
      const std::size_t role = (problem.gives + after_output) % 3;
      return Region{data[role], problem.types[role].bytes().count(), 16};
    };
    const cudaError_t status = Machine::serve(cudaErrorUnknown, [&](Machine& machine) {
      machine.require_current(stream);
      machine.launch(stream, Call::convolution, code,
                     {operand(0), {arguments.workspace, workspace.count(), 16}, operand(1), operand(2)},
                     [own = problem, data] { own.run(data); });
    });
    memory::cuda::check(status, "convolve");
  }

  ConvolutionProblem problem;
  Bytes workspace;
  cudaStream_t stream;
  std::size_t code;
};

}  // namespace

std::unique_ptr<kernels::Kernel> plan_convolution(const kernels::cuda::LibraryCall& library_call,
                                                  cudaStream_t stream, std::size_t code) {
  auto kernel = std::make_unique<LateConvolution>(library_call, stream, code);
  kernel->problem.check();
  require(!library_call.accumulates, "a graph of a convolution adds to nothing");
  return kernel;
}

}  // namespace troupe::cuda_double
