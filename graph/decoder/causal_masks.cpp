#include "graph/decoder/causal_masks.h"

#include <cmath>

#include "graph/inspect.h"
#include "kernels/attention.h"

namespace troupe::graph {
namespace {

/// Far from overflowing, whatever is multiplied.
constexpr std::int64_t linear_magnitude_max = std::int64_t{1} << 44;

/// The greatest magnitude up to which a type has every whole number.
std::int64_t exact_magnitude_of(ElementType element) {
  if (is_half(element)) return 256;
  if (element == ElementType::float32) return 1 << 24;
  if (element == ElementType::boolean) return 1;
  return byte_width(element) == 8 ? linear_magnitude_max
                                  : (std::int64_t{1} << (8 * byte_width(element) - 1)) - 1;
}

bool is_whole(double number) {
  return std::abs(number) <= linear_magnitude_max && number == std::trunc(number);
}

}  // namespace

MaskProver::MaskProver(Builder& builder, std::vector<NodeIndex> first_equivalents, std::int64_t length)
    : builder_(builder), first_equivalents_(std::move(first_equivalents)), length_(length) {
  // With room for a few numbers at each pair, as the indices of a scatter have.
  const std::int64_t elements_max =
      length <= computed_length_max ? 4 * computed_length_max * computed_length_max : 16 * length;
  for (NodeIndex index = 0; index < std::ssize(first_equivalents_); ++index) {
    const Node& node = builder.node(index);
    const auto is_affordable = [&](NodeIndex input) { return is_affordable_[input]; };
    is_affordable_.push_back(node.as<Parameter>() || node.as<Literal>() ||
                             (!node.as<Input>() && element_count(node.type.shape) <= elements_max &&
                              std::ranges::all_of(node.inputs, is_affordable)));
  }
}

std::variant<std::int64_t, MaskProver::Failure> MaskProver::window_of(Value attention, RowDigit queries) {
  const std::optional<std::int64_t> diagonal = attention.node().as<kernels::Attention>()->diagonal;
  const bool is_causal = diagonal == 0 && attention.size(1) == length_;
  if (diagonal && !is_causal) return *diagonal > 0 ? Failure::looks_ahead : Failure::not_a_window;
  if (attention.node().inputs.size() < 4)
    return is_causal ? std::variant<std::int64_t, Failure>{0} : Failure::looks_ahead;

  // The mask is [batch, queries, heads, keys], and heads may have been folded into the first two.
  const Value mask = attention.input(3);
  const std::int64_t folded = mask.size(1) / length_;
  std::optional<std::variant<std::int64_t, Failure>> verdict;
  for (std::int64_t head = 0; head < mask.size(0) * folded * mask.size(2); ++head) {
    const std::int64_t place = head / mask.size(2) % folded;
    const Linear query{place / queries.inner * queries.period() + place % queries.inner, queries.inner};
    const auto own =
        judge(mask, {{head / mask.size(2) / folded}, query, {head % mask.size(2)}, {.by_key = 1}}, is_causal);
    if (std::holds_alternative<Failure>(own)) return own;
    if (verdict.value_or(own) != own) return Failure::not_a_window;
    verdict = own;
  }
  return verdict.value();
}

std::variant<std::int64_t, MaskProver::Failure> MaskProver::judge(Value mask, const Element& element,
                                                                  bool is_causal) {
  const std::optional<Value> list = by_distance(form_of(mask, element), mask.element());
  if (!list) return length_ > computed_length_max ? Failure::too_long : Failure::not_a_window;
  const Tensor tensor = cast_tensor(builder_.evaluate(*list), ElementType::float32);
  const std::span<const float> terms = tensor.values<float>();
  const auto is_hidden = [](float term) { return term <= -kernels::hiding_gap; };
  if (!is_causal && !std::ranges::all_of(terms.first(length_ - 1), is_hidden)) return Failure::looks_ahead;
  const std::span<const float> behind = terms.last(length_);
  const auto end = std::ranges::find_if(behind, [](float term) { return term != 0; });
  if (end == behind.begin() || !std::all_of(end, behind.end(), is_hidden)) return Failure::not_a_window;
  return end == behind.end() ? 0 : end - behind.begin();
}

MaskProver::Form MaskProver::form_of(Value x, const Element& element) {
  constexpr int depth_max = 200;
  x = {builder_, first_equivalents_[x.index()]};  // Every layer may spell the mask anew.
  std::pair key{x.index(), element};
  if (const auto known = forms_.find(key); known != forms_.end()) return known->second;
  Form form = ++depth_ < depth_max ? derive(x, element) : Form{};
  --depth_;
  if (form.index() == 0 && is_affordable_[x.index()] && !x.node().as<Broadcast>()) form = compute(x, element);
  return forms_.emplace(std::move(key), form).first->second;
}

MaskProver::Form MaskProver::derive(Value x, const Element& element) {
  using namespace kernels;
  const Node& node = x.node();
  const auto is_exact = [&](const Form& form) {
    const auto* number = std::get_if<Linear>(&form);
    const std::int64_t most = exact_magnitude_of(x.element());
    const bool is_signed = is_floating(x.element()) || is_signed_integer(x.element());
    return number != nullptr ? is_within(*number, is_signed ? -most : 0, most + 1) : form.index() != 0;
  };
  if (node.as<Iota>()) return x.rank() == 1 && is_exact(element.front()) ? element.front() : Form{};
  if (!node.as<Unary>() && !node.as<Binary>() && !node.as<Select>() && !node.as<Cast>())
    return derive_moved(x, element);
  const std::vector<Form> operands =
      transformed(inputs_of(x), [&](Value input) { return form_of(input, element); });
  if (Form exact = derive_arithmetic(x, operands); is_exact(exact)) return exact;
  std::vector<Value> lists;
  for (const Form& operand : operands) {
    const std::optional<Value> list = by_distance(operand, x.input(lists.size()).element());
    if (!list) return {};
    lists.push_back(*list);
  }
  return simplified(builder_.add(node.operation, lists, {x.element(), lists.front().shape()}));
}

/// For nodes that only move elements: finds this one in an input.
MaskProver::Form MaskProver::derive_moved(Value x, Element element) {
  const Node& node = x.node();
  if (node.is_view()) {
    const Value source = x.input(0);
    const Layout layout = view_layout(node, Layout::dense(source.type())).value();
    Linear offset{layout.offset};
    for (const std::int64_t axis : all_axes(x))
      offset = offset + element[axis] * layout.operand.strides[axis];
    Element found;
    for (const std::int64_t stride : dense_strides(source.shape())) {
      const Linear place{offset.constant / stride, offset.by_query / stride, offset.by_key / stride};
      if (!is_within(place, 0, source.shape()[found.size()])) return {};
      offset = offset + found.emplace_back(place) * -stride;
    }
    return form_of(source, found);
  }
  if (const auto* concat = node.as<kernels::Concat>()) {
    for (Linear& place = element[concat->axis]; const Value part : inputs_of(x)) {
      if (is_within(place, 0, part.size(concat->axis))) return form_of(part, element);
      place.constant -= part.size(concat->axis);
    }
  }
  const std::optional<std::int64_t> axis = indexed_axis(node);
  const auto* scatter = node.as<kernels::Scatter>();
  if (!axis || (scatter && x.input(1).shape() != x.shape())) return {};
  const Form index = form_of(x.input(1), element);
  const auto* place = std::get_if<Linear>(&index);
  if (place == nullptr || !is_within(*place, 0, x.input(0).size(*axis))) return {};
  if (!scatter) {
    element[*axis] = *place;
    return form_of(x.input(0), element);
  }
  // This is how exporters assign to a whole mask: one update for each pair of positions, in their order.
  const bool replaces_all = scatter->reduction == Reduction::replace && x.size(*axis) == length_ * length_ &&
                            *place == element[*axis] && *place == Linear{0, length_, 1};
  return replaces_all ? form_of(x.input(2), element) : Form{};
}

MaskProver::Form MaskProver::derive_arithmetic(Value x, const std::vector<Form>& operands) {
  using enum BinaryFunction;
  const auto* left = std::get_if<Linear>(&operands.front());
  const auto* right = std::get_if<Linear>(&operands.back());
  if (left == nullptr) return {};
  if (x.node().as<kernels::Select>())
    return left->is_constant() ? operands[left->constant != 0 ? 1 : 2] : Form{};
  if (x.node().as<kernels::Cast>()) return x.element() != ElementType::boolean ? operands.front() : Form{};
  if (is(x, UnaryFunction::negate)) return *left * -1;
  const auto* kind = x.node().as<kernels::Binary>();
  if (kind == nullptr || right == nullptr) return {};
  if (kind->function == add) return *left + *right;
  const Linear difference = *left + *right * -1;
  if (kind->function == subtract) return difference;
  if (kind->function == multiply && (left->is_constant() || right->is_constant())) {
    const auto [scaled, factor] =
        left->is_constant() ? std::pair{*right, left->constant} : std::pair{*left, right->constant};
    const std::int64_t most = linear_magnitude_max / std::max<std::int64_t>(std::abs(factor), 1);
    return is_within(scaled, -most, most) ? scaled * factor : Form{};
  }
  const auto [least, most] = range_of(difference);
  if ((kind->function == minimum || kind->function == maximum) && (most <= 0 || least >= 0))
    return (most <= 0) == (kind->function == minimum) ? *left : *right;
  if (!kernels::is_comparison(kind->function)) return {};
  if (most < 0 || least > 0) return Linear{most < 0 && kind->function != equal ? 1 : 0};
  const std::optional<Value> list = by_distance(difference, ElementType::int64);
  return list ? simplified(binary(kind->function, *list, scalar_like(*list, 0))) : Form{};
}

MaskProver::Form MaskProver::compute(Value x, const Element& element) {
  const Strides strides = dense_strides(x.shape());
  Linear offset;
  for (const std::int64_t axis : all_axes(x)) offset = offset + element[axis] * strides[axis];
  const Tensor tensor = cast_tensor(builder_.evaluate(x), ElementType::float64);
  const double* numbers = tensor.values<double>().data() + offset.constant;
  const auto at = [&](std::int64_t query, std::int64_t key) {
    return numbers[query * offset.by_query + key * offset.by_key];
  };
  const auto holds_for_all = [&](const auto& expected) {
    for (std::int64_t query = 0; query < (offset.by_query != 0 ? length_ : 1); ++query) {
      for (std::int64_t key = 0; key < (offset.by_key != 0 ? length_ : 1); ++key) {
        if (at(query, key) != expected(query, key)) return false;
      }
    }
    return true;
  };
  if (is_whole(at(0, 0)) && is_whole(at(1, 0)) && is_whole(at(0, 1))) {
    const Linear guess{std::llround(at(0, 0)), std::llround(at(1, 0) - at(0, 0)),
                       std::llround(at(0, 1) - at(0, 0))};
    const auto guessed = [&](std::int64_t query, std::int64_t key) {
      return static_cast<double>(guess.constant + guess.by_query * query + guess.by_key * key);
    };
    if (holds_for_all(guessed)) return guess;
  }
  // Along one axis alone, all distances have to agree.
  const bool has_both = offset.by_query != 0 && offset.by_key != 0;
  const auto on_edge = [&](std::int64_t query, std::int64_t key) {
    return !has_both ? at(0, 0) : query >= key ? at(query - key, 0) : at(0, key - query);
  };
  if (!holds_for_all(on_edge)) return {};
  const Tensor places{{ElementType::int64, {2 * length_ - 1}}};
  for (std::int64_t distance = 1 - length_; std::int64_t& place : places.values<std::int64_t>()) {
    place = offset.constant + (distance >= 0 ? distance * offset.by_query : -distance * offset.by_key);
    ++distance;
  }
  return gather(reshape(x, {-1}), builder_.literal(places), 0);
}

std::optional<Value> MaskProver::by_distance(const Form& form, ElementType element) {
  if (const auto* list = std::get_if<Value>(&form)) return *list;
  const auto* number = std::get_if<Linear>(&form);
  if (number == nullptr || number->by_query != -number->by_key) return std::nullopt;
  return cast((iota(builder_, 2 * length_ - 1) + (1 - length_)) * number->by_query + number->constant,
              element);
}

/// A list that holds one whole number can take part in arithmetic again.
MaskProver::Form MaskProver::simplified(Value list) {
  const Tensor tensor = cast_tensor(builder_.evaluate(list), ElementType::float64);
  const std::span<const double> numbers = tensor.values<double>();
  const bool is_one_number =
      is_whole(numbers.front()) &&
      std::abs(numbers.front()) <= static_cast<double>(exact_magnitude_of(list.element())) &&
      std::ranges::count(numbers, numbers.front()) == std::ssize(numbers);
  return is_one_number ? Form{Linear{std::llround(numbers.front())}} : Form{list};
}

std::pair<std::int64_t, std::int64_t> MaskProver::range_of(const Linear& number) const {
  const auto [query_least, query_most] = std::minmax<std::int64_t>({0, number.by_query * (length_ - 1)});
  const auto [key_least, key_most] = std::minmax<std::int64_t>({0, number.by_key * (length_ - 1)});
  return {number.constant + query_least + key_least, number.constant + query_most + key_most};
}

bool MaskProver::is_within(const Linear& number, std::int64_t first, std::int64_t end) const {
  const auto [least, most] = range_of(number);
  return least >= first && most < end;
}

}  // namespace troupe::graph
