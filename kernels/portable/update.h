#pragma once

#include "kernels/portable/work.h"

namespace troupe::kernels::portable {

/// What an optimizer step applies to every element alike.
template <class T>
struct Coefficients {
  T gradient_factor;
  T step_size;
  T penalty;    ///< So much of the weight is added to the gradient,
  T shrinkage;  ///< or else, in AdamW, the weight is multiplied by this.
  T first_keep;
  T first_take = 1;
  T second_keep = 0;
  T second_take = 0;
  T second_correction = 1;
  T epsilon = 0;
  bool looks_ahead;

  TROUPE_HOST_DEVICE Coefficients(const Update& update, std::byte* settings)
      : looks_ahead(update.rule == Update::Rule::nesterov) {
    const Update::Step step = at<Update::Step>(settings, 0);
    const Update::Group group = at<Update::Group>(settings + sizeof step, update.group);
    const bool is_decoupled = update.rule == Update::Rule::adamw;
    gradient_factor = T(step.gradient_factor);
    step_size = T(group.learning_rate);
    penalty = T(is_decoupled ? 0 : group.weight_decay);
    shrinkage = T(is_decoupled ? 1 - group.learning_rate * group.weight_decay : 1);
    first_keep = T(group.beta1);
    if (!update.is_adaptive()) return;
    step_size = T(group.learning_rate / (1 - std::pow(group.beta1, step.number)));
    first_take = T(1 - group.beta1);
    second_keep = T(group.beta2);
    second_take = T(1 - group.beta2);
    second_correction = T(1 / std::sqrt(1 - std::pow(group.beta2, step.number)));
    epsilon = T(group.epsilon);
  }

  TROUPE_HOST_DEVICE bool skips() const { return gradient_factor < 0; }
};

/// A row is a run of elements, so that a thread works out the coefficients once for many.
struct UpdateWork {
  static constexpr Form form = Form::rows;
  static constexpr Types types = Types::floating;
  static constexpr bool widens = true;
  static constexpr std::int64_t row_length = 16384;

  Update update;
  ElementType element;
  bool has_state;
  std::int64_t count;

  template <class T, int Size = 1, class Team>
  TROUPE_HOST_DEVICE void row(const Team& team, const Buffers& buffers, std::int64_t index) const {
    const Coefficients<T> c(update, buffers.inputs[1]);
    const std::int64_t start = index * row_length;
    const std::int64_t length = smaller(count - start, +row_length);
    team.each(Run<Size>::count_in(length, start), [&](std::int64_t number) {
      const Run<Size> run(number, length, start);
      step<T, Size>(c, buffers, start + run.first, run.count);
    });
  }

 private:
  /// The weight takes the place of the settings among the inputs.
  enum Role : std::uint8_t { gradient, weight, first, second };

  template <class T, int Size>
  TROUPE_HOST_DEVICE void step(const Coefficients<T>& c, const Buffers& buffers, std::int64_t start,
                               int length) const {
    const bool is_sgd = !update.is_adaptive();
    const auto strip_of = [&](int operand) {
      const bool exists = operand == second ? !is_sgd : operand != first || has_state;
      return Strip{operand == weight ? buffers.output : buffers.inputs[operand], element, start,
                   exists ? length : 0};
    };
    if (c.skips()) return Lanes<T, Size>{}.write(strip_of(gradient));
    Tile<T, Size, 4> x(strip_of);
    TROUPE_UNROLL
    for (int i = 0; i < Size; ++i) {
      T& w = x.of[weight].of[i];
      T& m = x.of[first].of[i];
      T& v = x.of[second].of[i];
      const T g = x[gradient][i] * c.gradient_factor + c.penalty * w;
      m = m * c.first_keep + c.first_take * g;
      if (is_sgd) {
        w -= c.step_size * (c.looks_ahead ? g + c.first_keep * m : m);
      } else {
        v = v * c.second_keep + c.second_take * g * g;
        w = w * c.shrinkage - c.step_size * m / (std::sqrt(v) * c.second_correction + c.epsilon);
      }
    }
    if (!is_sgd) x[second].write(strip_of(second));
    if (has_state) x[first].write(strip_of(first));
    x[weight].write(strip_of(weight));
    Lanes<T, Size>{}.write(strip_of(gradient));
  }
};

}  // namespace troupe::kernels::portable
