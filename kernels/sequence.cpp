#include "kernels/sequence.h"

#include <algorithm>

#include "base/elements.h"
#include "base/errors.h"

namespace troupe::kernels {

std::byte* Place::in(const Arguments& arguments) const {
  if (area == Area::input) return arguments.inputs[input] + offset;
  return (area == Area::output ? arguments.output : arguments.workspace) + offset;
}

Operand aligned_operand(const TensorType& type) {
  return {type.element, type.shape, dense_strides(type.shape), /*is_aligned=*/true};
}

Piece Piece::in_workspace(const TensorType& type, Bytes& taken) {
  const Bytes offset = std::exchange(taken, taken + memory::aligned(type.bytes()));
  return {aligned_operand(type), Place{Place::Area::workspace} + static_cast<std::int64_t>(offset.count())};
}

Piece Piece::reshaped(const Shape& shape) const {
  return {{operand.element, shape, dense_strides(shape), operand.is_aligned}, place};
}

Piece Piece::swapped(std::size_t first, std::size_t second) const {
  Piece view = *this;
  std::swap(view.operand.shape[first], view.operand.shape[second]);
  std::swap(view.operand.strides[first], view.operand.strides[second]);
  return view;
}

Piece Piece::sliced(std::size_t axis, std::int64_t first, std::int64_t count) const {
  const auto skipped = first * operand.strides[axis] * static_cast<std::int64_t>(byte_width(operand.element));
  Piece view{operand, place + skipped};
  view.operand.shape[axis] = count;
  view.operand.is_aligned = operand.is_aligned && skipped % std::int64_t{vector_alignment} == 0;
  return view;
}

Piece Piece::broadcast(const Shape& shape) const {
  Piece view{{operand.element, shape, Strides(shape.size()), operand.is_aligned}, place};
  for (std::size_t axis = 0; axis < operand.shape.size(); ++axis) {
    if (operand.shape[axis] > 1) view.operand.strides[axis] = operand.strides[axis];
  }
  return view;
}

Part Part::of(const Primitive& primitive, const std::vector<Piece>& inputs, const Piece& output) {
  Part part{{primitive, {}, output.type()}, {}, output.place};
  for (const Piece& input : inputs) {
    part.call.inputs.push_back(input.operand);
    part.inputs.push_back(input.place);
  }
  return part;
}

Piece PartList::reserve(const TensorType& type) {
  Piece piece = Piece::in_workspace(type, taken);
  room = std::max(room, taken);
  return piece;
}

Piece PartList::add(const Primitive& primitive, const std::vector<Piece>& inputs, Piece output) {
  parts.push_back(Part::of(primitive, inputs, output));
  return output;
}

Bytes PartList::workspace_with(const std::function<Bytes(const Call& part)>& workspace_of) const {
  Bytes largest;
  for (const Part& part : parts) largest = std::max(largest, workspace_of(part.call));
  return room + largest;
}

void Sequence::launch(const Arguments& arguments) const {
  std::vector<std::byte*> inputs;
  for (const auto& [kernel, part] : steps_) {
    inputs.clear();
    for (std::size_t input = 0; input < part.inputs.size(); ++input) {
      inputs.push_back(part.inputs[input].in(arguments));
      // A misaligned access would cost a GPU its whole context, and name no node.
      ensure(!part.call.inputs[input].is_aligned ||
                 reinterpret_cast<std::uintptr_t>(inputs[input]) % vector_alignment == 0,
             "an operand is as aligned as it promised");
    }
    kernel->launch({inputs, part.output.in(arguments), arguments.workspace + workspace_offset_.count(),
                    arguments.fault, arguments.tag});
  }
}

}  // namespace troupe::kernels
