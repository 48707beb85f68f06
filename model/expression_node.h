#pragma once

#include "graph/model.h"
#include "graph/onnx/attributes.h"
#include "troupe/expression.h"

namespace troupe::modeling {

inline constexpr std::int64_t expression_opset = 20;

struct Operator {
  std::string type;
  graph::importer::Attributes attributes;
};

/// What an expression is, apart from its operands.
using Meaning = std::variant<graph::Input, Tensor, graph::ModelParameter, Operator>;

Expression make_expression(Meaning meaning, std::vector<Expression> operands = {});

/// A weight that the user has declared. It keeps a copy of `start`.
graph::ModelParameter declare_parameter(std::string name, const Tensor& start);

}  // namespace troupe::modeling

struct troupe::nn::Expression::Node {
  modeling::Meaning meaning;
  std::vector<Expression> operands;
};
