#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "troupe/tensor_type.h"

namespace troupe::graph::importer {

/// A place in Source::tensors.
enum TensorIndex : std::size_t {};

/// Stands, in a local function, for an attribute of the node that calls it.
struct Reference {
  std::string name;
};

struct SourceGraph;

/// Empty if it is of a kind that no supported operator takes.
using Attribute =
    std::variant<std::monostate, std::int64_t, double, std::string, Shape, std::vector<double>,
                 std::vector<std::string>, TensorIndex, std::shared_ptr<SourceGraph>, Reference>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

}  // namespace troupe::graph::importer
