#pragma once

#include "kernels/portable/work.h"

namespace troupe::kernels::portable {

/// What an optimizer step applies to every element alike.
template <class T>
struct Coefficients {
  T gradient_factor;
  T step_size;
  T decay;  ///< SGD adds this much of the weight to the gradient; AdamW multiplies the weight by it.
  T first_keep;
  T first_take;
  T second_keep;
  T second_take;
  T second_correction;
  T epsilon;

  TROUPE_HOST_DEVICE Coefficients(const Update& update, const double* settings)
      : gradient_factor(T(settings[2])),
        step_size(T(settings[0])),
        decay(T(update.weight_decay)),
        first_keep(T(update.momentum)),
        first_take(T(1 - update.beta1)),
        second_keep(T(update.beta2)),
        second_take(T(1 - update.beta2)),
        second_correction(1),
        epsilon(T(update.epsilon)) {
    if (update.rule == Update::Rule::sgd) return;
    step_size = T(settings[0] / (1 - std::pow(update.beta1, settings[1])));
    decay = T(1 - settings[0] * update.weight_decay);
    first_keep = T(update.beta1);
    second_correction = T(1 / std::sqrt(1 - std::pow(update.beta2, settings[1])));
  }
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
    const Coefficients<T> c(update, &at<double>(buffers.inputs[1], 0));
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
    const bool is_sgd = update.rule == Update::Rule::sgd;
    const auto strip_of = [&](int operand) {
      const bool exists = operand == second ? !is_sgd : operand != first || has_state;
      return Strip{operand == weight ? buffers.output : buffers.inputs[operand], element, start,
                   exists ? length : 0};
    };
    Tile<T, Size, 4> x(strip_of);
    TROUPE_UNROLL
    for (int i = 0; i < Size; ++i) {
      const T g = x[gradient][i] * c.gradient_factor;
      T& w = x.of[weight].of[i];
      T& m = x.of[first].of[i];
      T& v = x.of[second].of[i];
      m *= c.first_keep;
      if (is_sgd) {
        m += g + c.decay * w;
        w -= c.step_size * m;
      } else {
        m += c.first_take * g;
        v = v * c.second_keep + c.second_take * g * g;
        w = w * c.decay - c.step_size * m / (std::sqrt(v) * c.second_correction + c.epsilon);
      }
    }
    if (!is_sgd) x[second].write(strip_of(second));
    if (has_state) x[first].write(strip_of(first));
    x[weight].write(strip_of(weight));
    Lanes<T, Size>{}.write(strip_of(gradient));
  }
};

}  // namespace troupe::kernels::portable
