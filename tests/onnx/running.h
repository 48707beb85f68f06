#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <filesystem>

#include "base/elements.h"
#include "graph/interpreter.h"
#include "graph/onnx/onnx.h"
#include "io/catalog.h"
#include "io/stored_tensor.h"

namespace troupe::test {

inline Tensor read_case_tensor(const std::filesystem::path& folder, std::string_view kind,
                               std::size_t index) {
  io::StoredTensor tensor =
      io::open_tensor(folder / "test_data_set_0" / fmt::format("{}_{}.pb", kind, index));
  // NumPy has no bfloat16, so ONNX 1.12 stored its bits as uint16.
  if (tensor.type.element == ElementType::uint16 && folder.string().find("BFLOAT16") != std::string::npos) {
    tensor.type.element = ElementType::bfloat16;
  }
  return io::load(tensor);
}

inline graph::Binding binding_for(const Tensors& inputs) {
  graph::Binding binding{.value_of = [inputs](const std::string& name) { return inputs.at(name); }};
  for (const auto& [name, tensor] : inputs) binding.shapes.emplace(name, tensor.shape());
  return binding;
}

inline std::vector<Tensor> weights_of(const graph::Model& model) {
  std::vector<Tensor> weights;
  weights.reserve(model.parameters.size());
  for (const auto& parameter : model.parameters)
    weights.push_back(io::load({parameter.type, parameter.read}));
  return weights;
}

inline Tensors interpret(const graph::Model& model, Tensors inputs) {
  const graph::Graph graph = model.lower(binding_for(inputs));
  inputs.emplace(graph::random_key_input, Tensor::of<std::int64_t>({3}, {1, 0, 0}));
  return graph::Interpreter{graph, inputs, weights_of(model)}.outputs();
}

inline std::vector<double> numbers_in(const Tensor& tensor) {
  if (tensor.bytes().empty()) return {};
  const kernels::Call cast{
      kernels::Cast{}, {kernels::Operand::dense(tensor.type())}, {ElementType::float64, tensor.shape()}};
  const Tensor wide = kernels::evaluate(cast, std::array{tensor.bytes().data()});
  return {wide.values<double>().begin(), wide.values<double>().end()};
}

/// The defaults are those of ONNX's own test runner.
inline testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double relative = 1e-3,
                                         double absolute = 1e-7) {
  if (actual.type() != expected.type()) {
    return testing::AssertionFailure()
           << "got " << to_string(actual.type()) << ", not " << to_string(expected.type());
  }
  const std::vector<double> got = numbers_in(actual);
  const std::vector<double> wanted = numbers_in(expected);
  for (std::size_t index = 0; index < got.size(); ++index) {
    const double tolerance = is_floating(actual.element()) && std::isfinite(wanted[index])
                                 ? absolute + relative * std::abs(wanted[index])
                                 : 0;
    const bool same = got[index] == wanted[index] || (std::isnan(got[index]) && std::isnan(wanted[index]));
    if (!same && !(std::abs(got[index] - wanted[index]) <= tolerance)) {
      return testing::AssertionFailure()
             << "element " << index << " is " << got[index] << ", not " << wanted[index];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace troupe::test
