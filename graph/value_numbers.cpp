#include "graph/value_numbers.h"

#include <algorithm>
#include <functional>

#include "graph/attributes.h"
#include "graph/layout.h"
#include "graph/row_digit.h"

namespace troupe::graph {
namespace {

/// All that decides a value, as bytes.
class ValueKey {
 public:
  enum class Kind : std::uint8_t { contents, input, view, computed, routine };

  ValueKey(Kind kind, Value x) {
    add(std::array{static_cast<std::int64_t>(kind), static_cast<std::int64_t>(x.element()), x.count()});
  }

  template <class List>
  ValueKey& add(const List& list) {
    const std::span bytes = std::as_bytes(std::span{list});
    text_ += std::to_string(bytes.size()) + ':';
    text_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    return *this;
  }

  std::string text() { return std::move(text_); }

 private:
  std::string text_;
};

/// Sizes and strides by turns, without axes of size 1, and with those merged that follow on from each other.
std::vector<std::int64_t> merged_axes(const kernels::Operand& operand) {
  std::vector<std::int64_t> axes;
  for (std::size_t axis = 0; axis < operand.shape.size(); ++axis) {
    const std::int64_t size = operand.shape[axis];
    const std::int64_t stride = operand.strides[axis];
    if (size == 1) continue;
    if (axes.empty() || axes.back() != size * stride) axes.insert(axes.end(), {1, 0});
    axes.end()[-2] *= size;
    axes.back() = stride;
  }
  return axes;
}

bool ignores_shapes(const Node& node) {
  using namespace kernels;
  return node.as<Unary>() || node.as<Binary>() || node.as<Select>() || node.as<Cast>() || node.as<Iota>() ||
         node.as<Random>();
}

class ValueNumberer {
 public:
  using Number = ValueNumbers::Number;
  using Table = std::function<Number(std::string key)>;

  ValueNumberer(const Graph& graph, Table table) : builder_(graph), table_(std::move(table)) {}

  std::vector<Number> run() && {
    for (NodeIndex index = 0; index < builder_.node_count(); ++index) {
      const Value x{builder_, index};
      is_evaluated_.push_back(is_quick_to_evaluate(x));
      numbers_.push_back(x.node().is_view() && !is_evaluated_.back() ? number_view(x) : table_(key_of(x)));
    }
    return std::move(numbers_);
  }

 private:
  using Kind = ValueKey::Kind;

  /// Where a view lies in the dense elements of another value.
  struct Viewed {
    NodeIndex base = 0;
    Layout layout;
  };

  bool is_quick_to_evaluate(Value x) const {
    const auto is_evaluated = [&](NodeIndex input) { return is_evaluated_[input]; };
    return x.node().as<Literal>() || (builder_.is_constant(x) && x.count() <= evaluated_elements_max &&
                                      std::ranges::all_of(x.node().inputs, is_evaluated));
  }

  Number number_view(Value x) {
    const Value source = x.input(0);
    const auto inner = views_.find(source.index());
    const auto layout = inner != views_.end() ? view_layout(x.node(), inner->second.layout) : std::nullopt;
    const Viewed& view = views_[x.index()] =
        layout ? Viewed{inner->second.base, *layout}
               : Viewed{source.index(), view_layout(x.node(), Layout::dense(source.type())).value()};
    const kernels::Operand& operand = view.layout.operand;
    if (x.count() == Value{builder_, view.base}.count() && is_dense(operand.shape, operand.strides))
      return numbers_[view.base];
    const std::array<std::int64_t, 2> start{numbers_[view.base], view.layout.offset};
    return table_(ValueKey{Kind::view, x}.add(start).add(merged_axes(operand)).text());
  }

  std::string key_of(Value x) {
    const Node& node = x.node();
    if (x.count() == 0) return ValueKey{Kind::contents, x}.text();
    if (is_evaluated_[x.index()]) return ValueKey{Kind::contents, x}.add(builder_.evaluate(x).bytes()).text();
    if (const auto* input = node.as<Input>()) return ValueKey{Kind::input, x}.add(input->name).text();

    // A user's routine is made anew for each shape, and so is known by its stage.
    const std::optional<Attributes> attributes = attributes_of(node);
    ValueKey key = attributes ? ValueKey{Kind::computed, x}.add(*attributes)
                              : ValueKey{Kind::routine, x}.add(std::array{node.origin});
    for (const NodeIndex input : node.inputs) {
      key.add(std::array{numbers_[input]});
      if (!ignores_shapes(node) && !node.as<Unpack>()) key.add(builder_.node(input).type.shape);
    }
    return (ignores_shapes(node) ? key : key.add(x.shape())).text();
  }

  Builder builder_;
  Table table_;
  std::vector<Number> numbers_;
  std::vector<bool> is_evaluated_;
  std::map<NodeIndex, Viewed> views_;
};

}  // namespace

std::vector<ValueNumbers::Number> ValueNumbers::add(const Graph& graph) {
  const auto number = [&](std::string key) {
    return numbers_.try_emplace(std::move(key), static_cast<Number>(numbers_.size())).first->second;
  };
  return ValueNumberer{graph, number}.run();
}

std::vector<ValueNumbers::Number> ValueNumbers::find(const Graph& graph) const {
  const auto number = [&](const std::string& key) {
    const auto found = numbers_.find(key);
    return found != numbers_.end() ? found->second : unknown;
  };
  return ValueNumberer{graph, number}.run();
}

}  // namespace troupe::graph
