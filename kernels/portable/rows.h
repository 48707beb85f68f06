#pragma once

#include "kernels/portable/work.h"

// How a team works along the last axis of several inputs.
namespace troupe::kernels::portable {

/// The inputs' values at one place in a row.
template <class T>
struct Cell {
  Lanes<T, Inputs::count_max> values;
  std::int64_t position;

  TROUPE_HOST_DEVICE T operator[](int input) const { return values[input]; }
};

struct RowOperands {
  Inputs inputs;  ///< Its walk finds the starts of rows.
  ElementType output_element;
  std::int64_t length;
};

/// One row of each input and of a dense output, in the hands of a team. Its functions take a formula of a
/// Cell, and read only the first `Count` inputs for it.
template <class T, int Size, class Team>
class Row {
 public:
  static constexpr bool is_wide = Size > 1;

  TROUPE_HOST_DEVICE Row(const RowOperands& operands, const Team& team, const Buffers& buffers,
                         std::int64_t index)
      : operands_(operands),
        team_(team),
        buffers_(buffers),
        index_(index),
        starts_(operands.inputs.walk(index)) {}

  TROUPE_HOST_DEVICE std::int64_t index() const { return index_; }
  TROUPE_HOST_DEVICE std::int64_t length() const { return operands_.length; }
  TROUPE_HOST_DEVICE void synchronize() const { team_.synchronize(); }

  template <class Value = T>
  TROUPE_HOST_DEVICE Value element(int input, std::int64_t position) const {
    return load<Value>(buffers_.inputs[input], operands_.inputs.elements[input], offset_of(input, position));
  }

  /// `summarize` makes one value of the formula's in a run, which are `filler` beyond the end of the row.
  template <int Count, class Term, class Formula, class Value, class Summarize, class Join>
  TROUPE_HOST_DEVICE Value fold_runs(Term filler, Formula formula, Value identity, Summarize summarize,
                                     Join join) const {
    const auto summary = [&](std::int64_t number) {
      return summarize(evaluate<Count>(run(number), filler, formula));
    };
    return team_.fold(run_count(), identity, summary, join);
  }

  template <int Count, class Value, class Formula, class Join>
  TROUPE_HOST_DEVICE Value fold(Value identity, Formula formula, Join join) const {
    const auto summarize = [&](const Lanes<Value, Size>& terms) { return terms.fold(join); };
    return fold_runs<Count>(identity, formula, identity, summarize, join);
  }

  template <int Count, class Formula>
  TROUPE_HOST_DEVICE T sum(Formula formula) const {
    return fold<Count>(T(0), formula, [](T a, T b) { return a + b; });
  }

  template <int Count, class Formula>
  TROUPE_HOST_DEVICE void write(Formula formula) const {
    team_.each(run_count(), [&](std::int64_t number) {
      const Run<Size> part = run(number);
      evaluate<Count>(part, T(0), formula)
          .write({buffers_.output, operands_.output_element, index_ * length() + part.first, part.count});
    });
  }

  /// For an output with one element in a row.
  TROUPE_HOST_DEVICE void write_one(T value) const {
    team_.each(1, [&](std::int64_t) { convert(buffers_.output, operands_.output_element, index_, value); });
  }

 private:
  TROUPE_HOST_DEVICE std::int64_t run_count() const {
    return Run<Size>::count_in(length(), index_ * length());
  }
  TROUPE_HOST_DEVICE Run<Size> run(std::int64_t number) const {
    return {number, length(), index_ * length()};
  }

  TROUPE_HOST_DEVICE std::int64_t offset_of(int input, std::int64_t position) const {
    return starts_[input] + position * operands_.inputs.strides[input];
  }

  template <int Count, class Value, class Formula>
  TROUPE_HOST_DEVICE Lanes<Value, Size> evaluate(Run<Size> part, Value filler, Formula formula) const {
    const Tile<T, Size, Count> tile([&](int input) {
      return operands_.inputs.strip(buffers_, input, offset_of(input, part.first), part.count);
    });
    return Lanes<Value, Size>::from([&](int i) {
      const auto value_of = [&](int input) { return input < Count ? tile[input][i] : T(0); };
      const Value value = formula(Cell<T>{Lanes<T, Inputs::count_max>::from(value_of), part.first + i});
      return i < part.count ? value : filler;
    });
  }

  const RowOperands& operands_;
  const Team& team_;
  const Buffers& buffers_;
  std::int64_t index_;
  Offsets<Inputs::count_max> starts_;
};

/// Applies a `Rule`, which is called with a Row and the launch's buffers.
template <class Rule>
struct RowWork {
  static constexpr Form form = Form::rows;
  static constexpr Types types = Types::floating;
  static constexpr bool widens = true;

  RowOperands operands;
  Rule rule;

  template <class T, int Size = 1, class Team>
  TROUPE_HOST_DEVICE void row(const Team& team, const Buffers& buffers, std::int64_t index) const {
    rule(Row<T, Size, Team>(operands, team, buffers, index), buffers);
  }
};

}  // namespace troupe::kernels::portable
