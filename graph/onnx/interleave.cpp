// Merges the steps of an If's two branches, so that a cut divides the weights alike in both.

#include <algorithm>
#include <map>

#include "base/lists.h"
#include "graph/onnx/onnx_model.h"

namespace troupe::graph::importer {
namespace {

/// A step of each branch. Both read the same stored tensor.
struct StepPair {
  std::size_t first = 0;
  std::size_t second = 0;
};

/// The steps that read each stored tensor that is more than a setting, in order.
std::map<TensorIndex, std::vector<std::size_t>> weight_readers(const OnnxModel& model, const Source& source,
                                                               std::size_t begin, std::size_t end) {
  std::map<TensorIndex, std::vector<std::size_t>> readers;
  for (std::size_t step = begin; step < end; ++step) {
    for (const Slot input : model.steps[step].inputs) {
      const auto* tensor = model.tensor_in(input);
      if (tensor != nullptr &&
          element_count(source.tensors[*tensor].contents.type.shape) > literal_elements_max)
        readers[*tensor].push_back(step);
    }
  }
  return readers;
}

/// The most pairs that come in the same order in both branches: a longest increasing subsequence.
std::vector<StepPair> longest_in_order(std::vector<StepPair> all) {
  std::ranges::sort(all, [](StepPair one, StepPair other) {
    return std::pair{one.first, other.second} < std::pair{other.first, one.second};
  });
  std::vector<std::size_t> ends;  // For each length, the sequence of it that ends lowest.
  std::vector<std::size_t> before(all.size());
  for (std::size_t index = 0; index < all.size(); ++index) {
    const auto end = std::ranges::lower_bound(ends, all[index].second, {},
                                              [&](std::size_t known) { return all[known].second; });
    if (end != ends.begin()) before[index] = end[-1];
    (end == ends.end() ? ends.emplace_back() : *end) = index;
  }
  std::vector<StepPair> chosen(ends.size());
  std::size_t index = ends.empty() ? 0 : ends.back();
  for (auto pair = chosen.rbegin(); pair != chosen.rend(); ++pair, index = before[index]) *pair = all[index];
  return chosen;
}

template <class Item>
void reorder(std::vector<Item>& items, std::size_t begin, const std::vector<std::size_t>& order) {
  std::vector<Item> moved = transformed(order, [&](std::size_t index) { return std::move(items[index]); });
  std::ranges::move(moved, items.begin() + static_cast<std::ptrdiff_t>(begin));
}

}  // namespace

void interleave_branches(OnnxModel& model, const Source& source, std::size_t first, std::size_t second) {
  const std::size_t end = model.steps.size();
  auto others = weight_readers(model, source, second, end);
  std::vector<StepPair> all;
  for (const auto& [tensor, readers] : weight_readers(model, source, first, second)) {
    for (std::size_t use = 0; use < std::min(readers.size(), others[tensor].size()); ++use)
      all.push_back({readers[use], others[tensor][use]});
  }

  std::vector<std::size_t> order;
  StepPair next{first, second};
  const auto take_until = [&](StepPair limit) {
    while (next.first < limit.first) order.push_back(next.first++);
    while (next.second < limit.second) order.push_back(next.second++);
  };
  for (const StepPair pair : longest_in_order(std::move(all))) {
    take_until(pair);
    take_until({pair.first + 1, pair.second + 1});
    model.steps[pair.second].follows_counterpart = true;
  }
  take_until({second, end});
  reorder(model.steps, first, order);
  reorder(model.nodes, first, order);
}

}  // namespace troupe::graph::importer
