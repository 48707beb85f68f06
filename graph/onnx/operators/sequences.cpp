// Sequences and optionals, whose structure is settled while lowering.

#include "graph/onnx/operators.h"

namespace troupe::graph::importer {
namespace {

/// A place among `count`, from the end if it is negative. Inserting has one more.
std::ptrdiff_t place_in(const Sequence& sequence, std::optional<Value> position, bool inserts = false) {
  const std::int64_t count = std::ssize(sequence);
  const std::int64_t place = position ? integer_of(*position, 0) : inserts ? count : -1;
  if (place < -count || place >= count + (inserts ? 1 : 0))
    refuse("a sequence of {} has no position {}", count, place);
  return place < 0 ? place + count : place;
}

Results sequence_empty(const Call& call) { return call.sequences().make({}); }
Results sequence_construct(const Call& call) { return call.sequences().make(call.all_inputs()); }
Results sequence_at(const Call& call) { return call.sequence(0)[place_in(call.sequence(0), call[1])]; }
Results sequence_length(const Call& call) {
  return reshape(list_of(call.builder, {std::ssize(call.sequence(0))}), {});
}

Results sequence_insert(const Call& call) {
  Sequence tensors = call.sequence(0);
  tensors.insert(tensors.begin() + place_in(tensors, call.optional(2), /*inserts=*/true), call[1]);
  return call.sequences().make(std::move(tensors));
}

Results sequence_erase(const Call& call) {
  Sequence tensors = call.sequence(0);
  tensors.erase(tensors.begin() + place_in(tensors, call.optional(1)));
  return call.sequences().make(std::move(tensors));
}

Results split_to_sequence(const Call& call) {
  const Value x = call[0];
  const std::int64_t axis = call.integer("axis", 0);
  const std::int64_t size = x.size(axis);
  Shape lengths = call.optional(1) ? integers_of(call[1]) : Shape{1};
  if (!call.optional(1) || call[1].rank() == 0) {
    const std::int64_t longest = checked_extent("a part's length", lengths.front(), 1);
    if (size / longest > time_steps_max) refuse("it would make more than {} parts", time_steps_max);
    lengths.assign(size / longest, longest);
    if (size % longest != 0) lengths.push_back(size % longest);
  }
  Sequence parts = split_along(x, axis, lengths);
  if (!call.optional(1) && !call.flag("keepdims", true)) {
    for (Value& part : parts) part = squeeze(part, axis);
  }
  return call.sequences().make(std::move(parts));
}

Results concat_from_sequence(const Call& call) {
  Sequence parts = call.sequence(0);
  for (Value& part : parts) part = call.flag("new_axis") ? unsqueeze(part, call.integer("axis")) : part;
  return concat(parts, call.integer("axis"));
}

Results sequence_map(const Call& call) {
  const std::size_t count = call.sequence(0).size();
  std::vector<Sequence> outputs(call.output_count);
  for (std::size_t place = 0; place < count; ++place) {
    const std::vector<Value> inputs = transformed(call.all_inputs(), [&](Value input) {
      const Sequence* sequence = call.sequences().find(input);
      if (sequence && sequence->size() != count) refuse("its sequences must be of one length");
      return sequence ? (*sequence)[place] : input;
    });
    const std::vector<Value> results = call.repeat(inputs, outputs.size());
    for (std::size_t output = 0; output < outputs.size(); ++output)
      outputs[output].push_back(results[output]);
  }
  return transformed(outputs, [&](const Sequence& tensors) { return call.sequences().make(tensors); });
}

// An optional is its element, or else the handle of nothing.

bool has_element(const Call& call) {
  return call.optional(0) && call[0].index() != call.sequences().nothing().index();
}

Results make_optional(const Call& call) { return call.optional(0).value_or(call.sequences().nothing()); }
Results optional_has_element(const Call& call) {
  return scalar(call.builder, ElementType::boolean, has_element(call) ? 1 : 0);
}

Results optional_get_element(const Call& call) {
  if (!has_element(call)) refuse("its optional is empty");
  return call[0];
}

constexpr Operator sequence_table[] = {
    {"ConcatFromSequence", concat_from_sequence, "axis new_axis", every_input, 1},
    {"Optional", make_optional, "type", every_input, 1},
    {"OptionalGetElement", optional_get_element, "", every_input, 1},
    {"OptionalHasElement", optional_has_element, "", every_input, 1},
    {"SequenceAt", sequence_at, "", every_input, 1},
    {"SequenceConstruct", sequence_construct},
    {"SequenceEmpty", sequence_empty, "dtype=element"},
    {"SequenceErase", sequence_erase, "", every_input, 1},
    {"SequenceInsert", sequence_insert, "", every_input, 1},
    {"SequenceLength", sequence_length, "", every_input, 1},
    {"SequenceMap", sequence_map, "body", every_input, every_input},
    {"SplitToSequence", split_to_sequence, "axis keepdims"},
};

}  // namespace

std::span<const Operator> sequence_operators() { return sequence_table; }

}  // namespace troupe::graph::importer
