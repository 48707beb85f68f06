#include "kernels/cuda/library_calls/convolution.h"

#include <algorithm>
#include <climits>

#include "base/elements.h"
#include "kernels/contracts.h"
#include "kernels/portable/walk.h"

namespace troupe::kernels::cuda {
namespace {

std::int64_t window_span(const Window& window, std::size_t axis) {
  return (window.size[axis] - 1) * window.dilations[axis] + 1;
}

/// Whether cuDNN, which pads both ends alike, arrives at the result's size.
bool pads_evenly(const Window& window, const Shape& image, const Shape& result) {
  for (std::size_t axis = 0; axis < window.size.size(); ++axis) {
    const std::int64_t padding = window.padding_before[axis];
    const std::int64_t travel = image[axis + 2] + 2 * padding - window_span(window, axis);
    if (padding < 0 || padding >= window_span(window, axis) || travel < 0) return false;
    if (travel / window.strides[axis] + 1 != result[axis + 2]) return false;
  }
  return true;
}

/// The image that the windows cover exactly, padding included.
Shape covered_shape(const Window& window, Shape image, const Shape& result) {
  for (std::size_t axis = 0; axis < window.size.size(); ++axis) {
    image[axis + 2] = (result[axis + 2] - 1) * window.strides[axis] + window_span(window, axis);
  }
  return image;
}

/// Moves an image by the window's padding, forwards or backwards, into another shape that is otherwise zero.
Part shift_image(LibraryCall& library_call, const Window& window, std::int64_t direction, const Piece& image,
                 const Piece& output) {
  Pad pad{{0, 0}, Shape(output.operand.shape.size(), 1)};
  for (const std::int64_t padding : window.padding_before) pad.before.push_back(direction * padding);
  return Part::of(pad, {image, library_call.prepare(Iota{}, {}, {image.operand.element, {}})}, output);
}

void add_dense(LibraryCall& library_call, const Piece& input) {
  const bool is_usable = input.operand.is_aligned && is_dense(input.operand.shape, input.operand.strides);
  library_call.take(is_usable ? input.reshaped(input.operand.shape)
                              : library_call.prepare(Cast{}, {input}, input.type()));
}

/// cuDNN's tensor-core kernels work on copies with the channels last, in whole aligned accesses. They may
/// also split their sums, each split of a weight gradient taking as much as the weights in float32.
Bytes convolution_workspace(ElementType element, const ConvolutionShapes& shapes) {
  const auto copy_of = [](ElementType type, const Shape& shape) {
    return TensorType{type, portable::with_axis(shape, 1, divide_up(shape[1], row_unit) * row_unit)}.bytes();
  };
  const Bytes weights =
      copy_of(element == ElementType::float64 ? element : ElementType::float32, shapes.weights);
  return 64_KiB + copy_of(element, shapes.image) + copy_of(element, shapes.result) + weights +
         std::min(weights * 128, 16_MiB);
}

}  // namespace

std::optional<LibraryCall> convolution_library_call(const Call& call) {
  Convolution core = std::get<Convolution>(call.primitive);
  core.activation.reset();
  const Window window = core.window;
  const ElementType element = call.output.element;
  const bool gives_image = core.pass == Convolution::Pass::image_gradient;
  const auto [image, weights, result] = shapes_of(call);
  const bool is_even = pads_evenly(window, image, result);
  const Shape padded = is_even ? image : covered_shape(window, image, result);

  for (const Shape* shape : {&image, &weights, &result}) {
    if (element_count(*shape) == 0 || element_count(*shape) > INT_MAX) return std::nullopt;
  }
  if (!is_floating(element) || element_count(padded) > INT_MAX) return std::nullopt;

  LibraryCall library_call{convolution_workspace(element, {padded, weights, result})};
  if (!is_even) std::ranges::fill(core.window.padding_before, 0);
  library_call.core.call = {core, {}, gives_image ? TensorType{element, padded} : call.output};
  library_call.core.call.allows_tf32 = call.allows_tf32;

  if (is_even || gives_image) {
    add_dense(library_call, Piece::of_input(call, 0));
  } else {
    const Piece shifted = library_call.reserve({element, padded});
    library_call.before.push_back(shift_image(library_call, window, 1, Piece::of_input(call, 0), shifted));
    library_call.take(shifted);
  }
  add_dense(library_call, Piece::of_input(call, 1));

  if (!is_even && gives_image) {
    const Piece shifted = library_call.reserve({element, padded});
    library_call.core.output = shifted.place;
    library_call.after.push_back(
        shift_image(library_call, window, -1, shifted, {aligned_operand(call.output), {}}));
  }
  if (call.inputs.size() > 2) {
    Strides strides(result.size(), 0);
    strides[1] = call.inputs[2].strides[0];
    const Piece sums{aligned_operand(call.output), {}};
    const Piece bias{{element, result, strides}, {Place::Area::input, 2}};
    library_call.after.push_back(Part::of(Binary{BinaryFunction::add}, {sums, bias}, sums));
  }
  library_call.finish_with_epilogue(call);
  return library_call;
}

DirectConvolution::DirectConvolution(const Call& core)
    : pass(std::get<Convolution>(core.primitive).pass), window(std::get<Convolution>(core.primitive).window) {
  // A single spatial axis gets another before it.
  const auto widened = [is_line = window.size.size() == 1](Shape values, std::int64_t added) {
    if (is_line) values.insert(values.end() - 1, added);
    return values;
  };
  window = {widened(window.size, 1), widened(window.strides, 1), widened(window.dilations, 1),
            widened(window.padding_before, 0)};
  const auto piece = [&](const Shape& shape, Place place) {
    return Piece{aligned_operand({core.output.element, widened(shape, 1)}), place};
  };
  const Place first{Place::Area::input, 0};
  const Place second{Place::Area::input, 1};
  const ConvolutionShapes shapes = shapes_of(core);
  const bool gives_image = pass == Convolution::Pass::image_gradient;
  const bool gives_weights = pass == Convolution::Pass::weight_gradient;
  image = piece(shapes.image, gives_image ? Place{} : first);
  weights = piece(shapes.weights, gives_weights ? Place{} : second);
  result = piece(shapes.result, gives_image ? first : gives_weights ? second : Place{});
}

}  // namespace troupe::kernels::cuda
