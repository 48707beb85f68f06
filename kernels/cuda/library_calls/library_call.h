#pragma once

#include <optional>
#include <vector>

#include "kernels/sequence.h"

// cuBLASLt and cuDNN take only some layouts. A library call surrounds a call that they do take with the
// copies that lead to it. Library calls need no toolkit, so every build plans the same workspace for a GPU.
namespace troupe::kernels::cuda {

/// Of 16-bit elements in an aligned access.
inline constexpr std::int64_t row_unit = vector_alignment / 2;

/// Of each score matrix in the workspace of attention's plain form.
inline constexpr Bytes plain_scores_max = 32_MiB;

struct LibraryCall {
  /// Takes the most that the library may use, at the start of the workspace.
  explicit LibraryCall(Bytes most) : library_workspace(memory::aligned(most)), workspace(library_workspace) {}

  /// Sets room aside in the workspace.
  Piece reserve(const TensorType& type);

  /// Adds a step before the core, whose result lies in the workspace.
  Piece prepare(const Primitive& primitive, const std::vector<Piece>& inputs, const TensorType& type);

  /// Has the workspace hold these numbers, from the first step on.
  Piece hold(std::vector<float> numbers);

  /// Gives the core its next input.
  void take(const Piece& input);

  /// Has the call's epilogue run on the output, after all that is there so far.
  void finish_with_epilogue(const Call& call);

  std::vector<float> constants;
  Place constants_place;
  std::vector<Part> before;
  Part core;
  bool accumulates = false;
  std::vector<Part> after;
  Bytes library_workspace;
  Bytes workspace;
};

/// How a matrix lies, as BLAS sees it.
struct MatrixOrder {
  bool by_rows = true;
  std::int64_t leading = 0;  ///< From one row, or column, to the next.
};

/// Of an operand [batch, rows, columns]. It has none if BLAS cannot read it in place.
std::optional<MatrixOrder> order_of(const Operand& matrices);

/// The core multiplies operands of rank 3 that have a MatrixOrder. If `is_fast`, it may have an activation,
/// rows that are padded, and an aligned third input: a dense addend if the library call accumulates, and
/// otherwise a bias. There is no library call for empty or enormous matrices, or for integers but a
/// SignedProduct's.
std::optional<LibraryCall> product_library_call(const Call& call, bool is_fast);

}  // namespace troupe::kernels::cuda
