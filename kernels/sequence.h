#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "kernels/kernel.h"

// A call that is carried out as several others, which hand on their results in its workspace.
namespace troupe::kernels {

/// A place in the memory of a launch.
struct Place {
  enum class Area : std::uint8_t { input, output, workspace };

  Area area = Area::output;
  std::size_t input = 0;    ///< Which, in that area.
  std::int64_t offset = 0;  ///< In bytes.

  Place operator+(std::int64_t bytes) const { return {area, input, offset + bytes}; }
  std::byte* in(const Arguments& arguments) const;
};

/// A dense operand at a place that a sequence or a plan has chosen.
Operand aligned_operand(const TensorType& type);

/// A tensor in the memory of a launch.
struct Piece {
  Operand operand;
  Place place;

  static Piece of_input(const Call& call, std::size_t input) {
    return {call.inputs[input], {Place::Area::input, input}};
  }

  /// Dense, behind the bytes of the workspace that are `taken`, to which it adds its own.
  static Piece in_workspace(const TensorType& type, Bytes& taken);

  TensorType type() const { return {operand.element, operand.shape}; }

  /// Of a dense piece.
  Piece reshaped(const Shape& shape) const;
  Piece swapped(std::size_t first, std::size_t second) const;
  Piece sliced(std::size_t axis, std::int64_t first, std::int64_t count) const;

  /// Repeats the axes of size 1, or else a scalar.
  Piece broadcast(const Shape& shape) const;
};

struct Part {
  /// The output is dense. That of a Cast may lie anywhere, since the portable kernel checks its alignment.
  static Part of(const Primitive& primitive, const std::vector<Piece>& inputs, const Piece& output);

  Call call;
  std::vector<Place> inputs;
  Place output;
};

/// Parts in their order, with the room in which they hand on their results.
struct PartList {
  /// Dense, behind the bytes that are `taken`.
  Piece reserve(const TensorType& type);

  /// Gives back `output`.
  Piece add(const Primitive& primitive, const std::vector<Piece>& inputs, Piece output);

  /// The room, and behind it the parts' own workspace.
  Bytes workspace_with(const std::function<Bytes(const Call& part)>& workspace_of) const;

  std::vector<Part> parts;
  Bytes room;  ///< The most that was ever taken.
  Bytes taken;
};

class Sequence final : public Kernel {
 public:
  /// The parts' own workspace starts that far into the sequence's.
  explicit Sequence(Bytes workspace_offset = {}) : workspace_offset_(workspace_offset) {}

  void append(std::shared_ptr<const Kernel> kernel, const Part& part) {
    steps_.emplace_back(std::move(kernel), part);
  }

  void launch(const Arguments& arguments) const override;

 private:
  Bytes workspace_offset_;
  std::vector<std::pair<std::shared_ptr<const Kernel>, Part>> steps_;
};

}  // namespace troupe::kernels
