#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "troupe/expression.h"
#include "troupe/onnx_options.h"
#include "troupe/stage.h"

namespace troupe {

namespace modeling {
struct ModelDefinition;
}

/// In an input's shape, a size that each request chooses.
inline constexpr std::int64_t any_size = -1;

/// A stage's name, and the names of the tensors that it reads and gives.
struct Wiring {
  std::string name;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::optional<int> device;  ///< Pins it to this place in the device list.
};

/// Stages, in any order, joined by the names of their tensors. Its outputs are those that no stage reads.
/// It is only a description: a Pipeline serves it, and a Trainer trains it. Copies are cheap and independent,
/// but share their Stage objects.
class Model {
 public:
  Model();

  /// One nameless stage.
  explicit Model(const std::filesystem::path& onnx_file, const OnnxOptions& options = {});

  /// Declares a tensor that requests bring. One that an ONNX stage reads needs no declaration.
  Model& input(std::string name, ElementType element, const Shape& shape);

  /// An ONNX model, which is cut among the devices unless it is pinned. The wiring renames its inputs and
  /// outputs in the file's order, and a list that is left empty keeps the file's names. Inputs that have
  /// a default count last. Those that the list leaves out are used if a request brings them, by their own
  /// names.
  Model& add(const Wiring& wiring, const std::filesystem::path& onnx_file, const OnnxOptions& options = {});

  /// The user's own code.
  Model& add(const Wiring& wiring, std::shared_ptr<Stage> stage);

  /// A function that takes an Expression for each input, and gives one or a vector of them. It is called now.
  template <class Formula>
    requires requires(Formula formula) { std::function{formula}; }
  Model& add(const Wiring& wiring, Formula formula) {
    return add_formula(wiring, std::function{std::move(formula)});
  }

  /// Throws Refusal if there is none of that name.
  Tensor weight(const std::string& name) const;

  /// Writes some stages, by default all, as an ONNX file: either stages of expressions, or one ONNX stage.
  void save(const std::filesystem::path& onnx_file, const std::vector<std::string>& stages = {}) const;

 private:
  friend struct modeling::ModelDefinition;

  template <class Result, class... Arguments>
  Model& add_formula(const Wiring& wiring, const std::function<Result(Arguments...)>& formula) {
    const std::vector<Expression> inputs = inputs_of(wiring, sizeof...(Arguments));
    const auto call = [&]<std::size_t... Index>(std::index_sequence<Index...>) {
      return std::vector<Expression>{formula(inputs[Index]...)};
    };
    return add_expressions(wiring, call(std::index_sequence_for<Arguments...>{}));
  }

  static std::vector<Expression> inputs_of(const Wiring& wiring, std::size_t count);
  Model& add_expressions(const Wiring& wiring, const std::vector<Expression>& outputs);
  modeling::ModelDefinition& edit();

  std::shared_ptr<const modeling::ModelDefinition> definition_;
};

}  // namespace troupe
