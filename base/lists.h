#pragma once

#include <functional>
#include <iterator>
#include <vector>

namespace troupe {

/// What `function` gives for each item. It is called in their order.
template <class List, class Function>
auto transformed(const List& list, Function function) {
  std::vector<std::decay_t<std::invoke_result_t<Function&, decltype(*std::begin(list))>>> results;
  results.reserve(std::size(list));
  for (const auto& item : list) results.push_back(std::invoke(function, item));
  return results;
}

}  // namespace troupe
