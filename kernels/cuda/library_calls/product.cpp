#include <algorithm>
#include <climits>
#include <tuple>

#include "base/elements.h"
#include "kernels/cuda/library_calls/library_call.h"
#include "kernels/portable/walk.h"

namespace troupe::kernels::cuda {
namespace {

std::vector<std::int64_t> without_last(std::vector<std::int64_t> values, std::size_t count) {
  values.resize(values.size() - count);
  return values;
}

/// The 32 MiB that NVIDIA advises for Hopper. A small product cannot use more than a partial sum for each of
/// its terms, and a tiny one takes no longer than its launch.
Bytes product_workspace(std::int64_t results, std::int64_t depth) {
  constexpr std::int64_t tiny_terms = 1 << 18;
  constexpr std::int64_t terms_max = (32_MiB).count() / sizeof(float);
  const std::int64_t terms = std::min(std::min(results, terms_max) * depth, terms_max);
  return terms < tiny_terms ? 4_KiB : Bytes{sizeof(float)} * terms;
}

/// Gives the core an input as [batch, rows, columns], where it lies if BLAS can read it there.
void add_matrices(LibraryCall& library_call, std::size_t input, const Operand& operand) {
  const std::size_t rows = operand.shape.size() - 2;
  const std::size_t columns = rows + 1;
  const portable::Layout batch =
      portable::collapse({without_last(operand.shape, 2), {without_last(operand.strides, 2)}});
  const std::int64_t count = element_count(batch.shape);
  const bool has_one_stride = batch.shape.size() == 1;
  Operand matrices{operand.element,
                   {count, operand.shape[rows], operand.shape[columns]},
                   {count == 1 ? 0 : batch.strides[0][0], operand.strides[rows], operand.strides[columns]},
                   operand.is_aligned};
  Place place{Place::Area::input, input};

  if (!has_one_stride || !order_of(matrices)) {
    const bool is_one_matrix = has_one_stride && matrices.strides[0] == 0;
    Operand source = operand;
    if (is_one_matrix) std::fill_n(source.shape.begin(), rows, 1);
    place = library_call.prepare(Cast{}, {{source, place}}, {source.element, source.shape}).place;
    matrices = aligned_operand({matrices.element, matrices.shape});
    if (is_one_matrix) matrices.strides[0] = 0;
  }
  library_call.take({matrices, place});
}

/// A batch that shares its right side is one tall product, which fills a GPU better.
void stack_batch(Operand& left, Operand& right) {
  const auto [count, rows, depth] = std::tuple{left.shape[0], left.shape[1], left.shape[2]};
  const std::int64_t row_stride = rows == 1 ? left.strides[0] : left.strides[1];
  const Operand tall{
      left.element, {1, count * rows, depth}, {0, row_stride, left.strides[2]}, left.is_aligned};
  if (right.strides[0] != 0 || left.strides[0] != rows * row_stride || !order_of(tall)) return;
  left = tall;
  right.shape[0] = 1;
}

bool is_bias(const Operand& addend) {
  for (std::size_t axis = 0; axis + 1 < addend.shape.size(); ++axis) {
    if (addend.shape[axis] > 1 && addend.strides[axis] != 0) return false;
  }
  return addend.strides.back() == 1;
}

void add_addend(LibraryCall& library_call, const Operand& addend, bool is_fast) {
  // A dense addend may be the output's own memory, which a bias must not be.
  const bool is_matrix = is_dense(addend.shape, addend.strides);
  const Place place{Place::Area::input, 2};
  if (!is_fast || !addend.is_aligned || !(is_matrix || is_bias(addend))) {
    // The output starts as a copy of it.
    library_call.before.push_back({{Cast{}, {addend}, {addend.element, addend.shape}}, {place}, {}});
    library_call.accumulates = true;
    return;
  }
  Operand given = aligned_operand(library_call.core.call.output);
  if (!is_matrix) given.strides = {0, 0, 1};
  library_call.take({given, place});
  library_call.accumulates = is_matrix;
}

bool has_whole_rows(const Operand& matrix) {
  const auto [by_rows, leading] = order_of(matrix).value();
  return matrix.is_aligned && leading % row_unit == 0 && matrix.shape[by_rows ? 2 : 1] % row_unit == 0;
}

/// cuBLASLt's fast kernels want each row to be a multiple of 16 bytes, and its others are several times
/// slower. Copying is cheaper than that only where each number is used many times.
bool is_worth_padding(const LibraryCall& library_call) {
  constexpr std::int64_t side_min = 128;
  const Call& core = library_call.core.call;
  const Shape& shape = core.output.shape;
  const bool starts_from_output = library_call.accumulates && core.inputs.size() == 2;
  const bool is_whole =
      has_whole_rows(core.inputs[0]) && has_whole_rows(core.inputs[1]) && shape[2] % row_unit == 0;
  return byte_width(core.inputs[0].element) == 2 && shape[0] == 1 && !starts_from_output &&
         std::min({shape[1], shape[2], core.inputs[0].shape[2]}) >= side_min && !is_whole;
}

/// A matrix grown to `shape` by zeros, and in its own order.
Piece padded(LibraryCall& library_call, Piece matrix, Shape shape) {
  if (!order_of(matrix.operand).value().by_rows) {
    std::swap(shape[1], shape[2]);
    return padded(library_call, matrix.swapped(1, 2), shape).swapped(1, 2);
  }
  const ElementType element = matrix.operand.element;
  for (const std::int64_t axis : {2, 1}) {
    const Shape& sizes = matrix.operand.shape;
    if (sizes[axis] == shape[axis]) continue;
    const Piece zeros = library_call.prepare(Iota{}, {}, {element, {}})
                            .broadcast(portable::with_axis(sizes, axis, shape[axis] - sizes[axis]));
    matrix = library_call.prepare(Concat{axis}, {matrix, zeros},
                                  {element, portable::with_axis(sizes, axis, shape[axis])});
  }
  return has_whole_rows(matrix.operand) ? matrix : library_call.prepare(Cast{}, {matrix}, matrix.type());
}

/// Rounds up each size along which an operand is contiguous, and cuts the result back.
void pad_rows(LibraryCall& library_call) {
  const Part given = library_call.core;
  const auto input = [&](std::size_t number) {
    return Piece{given.call.inputs[number], given.inputs[number]};
  };
  const auto lies_by_rows = [&](std::size_t number) {
    return order_of(given.call.inputs[number]).value().by_rows;
  };
  const auto grown = [](std::int64_t size, bool is_contiguous) {
    return is_contiguous ? divide_up(size, row_unit) * row_unit : size;
  };
  const auto& [element, shape] = given.call.output;
  const std::int64_t rows = grown(shape[1], !lies_by_rows(0));
  const std::int64_t depth = grown(given.call.inputs[0].shape[2], lies_by_rows(0) || !lies_by_rows(1));
  const std::int64_t columns = grown(shape[2], true);
  const Shape whole{1, rows, columns};

  library_call.core.inputs.clear();
  library_call.core.call.inputs.clear();
  library_call.take(padded(library_call, input(0), {1, rows, depth}));
  library_call.take(padded(library_call, input(1), {1, depth, columns}));
  if (library_call.accumulates) {
    library_call.take(padded(library_call, input(2), whole));
  } else if (given.inputs.size() > 2) {
    library_call.take(
        padded(library_call, input(2).reshaped({1, 1, shape[2]}), {1, 1, columns}).broadcast(whole));
  }
  if (whole == shape) return;
  const Piece result = library_call.reserve({element, whole});
  library_call.core.call.output = result.type();
  library_call.core.output = result.place;
  library_call.after.push_back(Part::of(Cast{}, {result.sliced(1, 0, shape[1]).sliced(2, 0, shape[2])},
                                        {aligned_operand(given.call.output), {}}));
}

/// cuBLASLt's GELU takes an approximate tanh, which is close enough only for 16 bits.
bool is_epilogue(const Activation& activation, ElementType element) {
  return activation == UnaryFunction::relu ||
         (activation == UnaryFunction::gelu_tanh && byte_width(element) == 2);
}

}  // namespace

std::optional<MatrixOrder> order_of(const Operand& matrices) {
  if (matrices.strides[0] < 0) return std::nullopt;
  for (const bool by_rows : {true, false}) {
    const std::size_t outer = by_rows ? 1 : 2;
    const std::size_t inner = by_rows ? 2 : 1;
    const std::int64_t length = matrices.shape[inner];
    const std::int64_t leading = matrices.shape[outer] == 1 ? length : matrices.strides[outer];
    if ((length == 1 || matrices.strides[inner] == 1) && leading >= length && leading <= INT_MAX) {
      return MatrixOrder{by_rows, leading};
    }
  }
  return std::nullopt;
}

std::optional<LibraryCall> product_library_call(const Call& call, bool is_fast) {
  const auto& [element, shape] = call.output;
  const std::int64_t results = element_count(shape);
  const std::int64_t depth = call.inputs[0].shape.back();
  const bool is_signed_product = element == ElementType::int32 && call.inputs[0].element == ElementType::int8;
  if ((!is_floating(element) && !is_signed_product) || results == 0 || depth == 0) return std::nullopt;
  if (std::max({results / shape.back(), shape.back(), depth}) > INT_MAX) return std::nullopt;

  LibraryCall library_call{product_workspace(results, depth)};
  Call& core = library_call.core.call;
  add_matrices(library_call, 0, call.inputs[0]);
  add_matrices(library_call, 1, call.inputs[1]);
  stack_batch(core.inputs[0], core.inputs[1]);
  core.output = {element, portable::with_axis(core.inputs[0].shape, 2, shape.back())};
  core.allows_tf32 = call.allows_tf32;
  if (call.inputs.size() > 2) add_addend(library_call, call.inputs[2], is_fast);
  if (is_fast && is_worth_padding(library_call)) pad_rows(library_call);
  if (is_fast && is_epilogue(std::get<MatMul>(call.primitive).activation, element)) {
    core.primitive = call.primitive;
  } else {
    core.primitive = MatMul{};
    library_call.finish_with_epilogue(call);
  }
  return library_call;
}

}  // namespace troupe::kernels::cuda
