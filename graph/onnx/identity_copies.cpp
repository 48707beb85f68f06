// Reads the Identity nodes that PyTorch's TorchScript exporter leaves where it has merged initializers.
//
// It merges twice: first those at one address, which are one parameter, and then those of equal value, which
// are not. Each pass goes through the named tensors and then the folded ones, by rising number, and puts each
// new node at the very front. So a file starts with the second pass's nodes, and each pass's are in reverse.

#include <algorithm>
#include <charconv>
#include <limits>

#include "base/text.h"
#include "graph/onnx/copies.h"

namespace troupe::graph::importer {
namespace {

bool is_number(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char one) { return one >= '0' && one <= '9'; });
}

/// Where the passes meet a tensor. Named ones come first.
std::int64_t pass_position(std::string_view name) {
  std::int64_t number = -1;
  if (!is_generated_name(name)) return number;
  name.remove_prefix(name.rfind('_') + 1);
  std::from_chars(name.data(), name.data() + name.size(), number);
  return number;
}

bool is_merge_node(const onnx::NodeProto& node) {
  return node.op_type() == "Identity" && node.name().starts_with("Identity_") && node.input_size() == 1 &&
         node.output_size() == 1 && node.attribute_size() == 0;
}

/// `copies` are in the order of their nodes.
void note_passes(std::span<Copy> copies, std::size_t first_index) {
  auto by_value_end = copies.begin();
  auto copy = copies.begin();
  for (std::int64_t before = std::numeric_limits<std::int64_t>::max(); copy != copies.end(); ++copy) {
    const std::int64_t position = pass_position(copy->name);
    // Only the second pass turns what an Identity reads into another.
    if (position > std::exchange(before, position) || *copy->source >= first_index) break;
    if (position < 0) by_value_end = copy + 1;
  }
  for (Copy& early : std::span{copies.begin(), by_value_end}) early.merge = Copy::Merge::by_value;
  for (Copy& late : std::span{copy, copies.end()}) {
    if (is_generated_name(late.name)) late.merge = Copy::Merge::by_address;
  }
}

/// Buffers that are scalars mostly fill masks.
bool is_only_a_filler(const Copy& copy) {
  return std::ranges::all_of(copy.readings,
                             [](Reading reading) { return reading.node->op_type() == "Where"; });
}

}  // namespace

std::string_view without_number(std::string_view name) {
  const std::size_t mark = name.rfind('_');
  return mark != std::string_view::npos && is_number(name.substr(mark + 1)) ? name.substr(0, mark) : name;
}

bool is_generated_name(std::string_view name) {
  const std::string_view stem = without_number(name);
  return name.starts_with("onnx::") || name.starts_with('/') || is_number(name) ||
         (stem != name && (stem == "val" || stem == "_val" || stem == "_v"));
}

Copies find_identity_copies(const Initializers& initializers) {
  Copies copies;
  std::unordered_map<std::string, std::size_t> indices;
  for (onnx::TensorProto* storage : initializers.all()) {
    indices[storage->name()] = copies.size();
    copies.push_back({storage, storage->name(), initializers.readings(storage->name())});
  }
  if (initializers.model().producer_name() != "pytorch") return copies;

  const std::size_t stored_count = copies.size();
  std::set<const onnx::NodeProto*> merge_nodes;
  for (onnx::NodeProto& node : *initializers.model().mutable_graph()->mutable_node()) {
    if (!is_merge_node(node) || !indices.contains(node.input(0))) continue;
    const std::size_t source = indices.at(node.input(0));
    if (!indices.emplace(node.output(0), copies.size()).second) continue;
    merge_nodes.insert(&node);
    copies.push_back({.storage = copies[source].storage,
                      .name = node.output(0),
                      .readings = initializers.readings(node.output(0)),
                      .identity = &node,
                      .source = source});
  }
  note_passes(std::span{copies}.subspan(stored_count), stored_count);
  for (Copy& copy : copies) {
    std::erase_if(copy.readings, [&](Reading reading) { return merge_nodes.contains(reading.node); });
    // This exporter writes a formula's numbers as Constant nodes, so one with a name is the module's own.
    if (initializers.count(copy.storage) == 1 && !is_generated_name(copy.name) && !is_only_a_filler(copy)) {
      copy.provenance.kind = Provenance::Kind::named_number;
    }
    // Such as the squares in a penalty on a weight, whose gradient could no longer reach that weight.
    if (copy.name.starts_with("onnx::Reduce")) {
      copy.provenance.obstacle = fmt::format(
          "the exporter has computed {} from a weight, and no gradient can pass through that; export with "
          "do_constant_folding=False",
          quote(copy.name));
    }
  }
  return copies;
}

}  // namespace troupe::graph::importer
