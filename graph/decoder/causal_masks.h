#pragma once

#include <map>
#include <optional>
#include <variant>

#include "graph/row_digit.h"

namespace troupe::graph {

/// Proves what a mask does to every pair of a query's and a key's position, mostly without computing it.
///
/// It follows one element of the mask back through its formula, with the two positions as unknowns. Whole
/// numbers stay linear in them. Comparing two such numbers gives a value that depends on the distance between
/// the positions alone, as does all that is computed from such values, so each distance is tried just once.
/// What has neither form is computed in full, and looked through.
class MaskProver {
 public:
  /// The most positions for which it will do that.
  static constexpr std::int64_t computed_length_max = 2048;

  enum class Failure : std::uint8_t {
    looks_ahead,
    not_a_window,  ///< It adds a bias, or hides keys in another pattern.
    too_long,      ///< It would have to be computed.
  };

  /// `builder` has the graph, and can evaluate its weights.
  MaskProver(Builder& builder, std::vector<NodeIndex> first_equivalents, std::int64_t length);

  /// How many positions each query of a self-attention sees, with its own, or 0 for all before it.
  /// `queries` is where those have the positions.
  std::variant<std::int64_t, Failure> window_of(Value attention, RowDigit queries);

 private:
  /// constant + by_query * query + by_key * key
  struct Linear {
    std::int64_t constant = 0;
    std::int64_t by_query = 0;
    std::int64_t by_key = 0;

    Linear operator+(const Linear& other) const {
      return {constant + other.constant, by_query + other.by_query, by_key + other.by_key};
    }
    Linear operator*(std::int64_t factor) const {
      return {constant * factor, by_query * factor, by_key * factor};
    }
    bool is_constant() const { return by_query == 0 && by_key == 0; }
    friend auto operator<=>(const Linear&, const Linear&) = default;
  };

  /// An element of a value, by axis.
  using Element = std::vector<Linear>;

  /// What an element is: unknown, a whole number, or a list by distance from 1 - length to length - 1.
  using Form = std::variant<std::monostate, Linear, Value>;

  Form form_of(Value x, const Element& element);
  Form derive(Value x, const Element& element);
  Form derive_moved(Value x, Element element);
  Form derive_arithmetic(Value x, const std::vector<Form>& operands);
  Form compute(Value x, const Element& element);

  std::optional<Value> by_distance(const Form& form, ElementType element);
  Form simplified(Value list);
  std::pair<std::int64_t, std::int64_t> range_of(const Linear& number) const;
  bool is_within(const Linear& number, std::int64_t first, std::int64_t end) const;
  std::variant<std::int64_t, Failure> judge(Value mask, const Element& element, bool is_causal);

  Builder& builder_;
  std::vector<NodeIndex> first_equivalents_;
  std::int64_t length_;
  std::vector<bool> is_affordable_;  ///< By node: whether it can be computed.
  std::map<std::pair<NodeIndex, Element>, Form> forms_;
  int depth_ = 0;
};

}  // namespace troupe::graph
