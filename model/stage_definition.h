#pragma once

#include "base/immovable.h"
#include "graph/model.h"
#include "io/stored_tensor.h"
#include "troupe/model.h"

namespace troupe::modeling {

/// What a stage is lowered for. Tensors have the wiring's names.
struct LoweringRequest {
  graph::Binding binding;
  io::TensorTypes types;  ///< Of its inputs, but for those that the request left out.
  bool training = false;

  /// Throws Refusal if it was left out.
  const TensorType& type_of(const std::string& input) const;
};

/// What one of a Model's stages is made of. It is immutable.
class StageDefinition : Immovable {
 public:
  explicit StageDefinition(Wiring given) : wiring(std::move(given)) {}
  virtual ~StageDefinition() = default;

  /// Origins and parameters are places in this stage's own lists.
  virtual graph::Graph lower(const LoweringRequest& request) const = 0;

  /// The file's model, if the stage is one.
  virtual std::shared_ptr<const graph::Model> onnx() const { return nullptr; }

  /// "STAGE/name".
  std::string qualified(const std::string& name) const {
    return wiring.name.empty() ? name : wiring.name + '/' + name;
  }

  Wiring wiring;
  std::vector<graph::ModelNode> nodes;
  std::vector<graph::ModelParameter> parameters;
  std::vector<graph::ModelInput> optional_inputs;  ///< Unwired; a request may bring them.
  bool counts_rows = false;                        ///< See StageTraits.
};

std::shared_ptr<const StageDefinition> make_onnx_stage(Wiring wiring,
                                                       std::shared_ptr<const graph::Model> file);
std::shared_ptr<const StageDefinition> make_custom_stage(Wiring wiring, std::shared_ptr<Stage> code);

/// All that a Model has been told.
struct ModelDefinition {
  static const ModelDefinition& of(const Model& model) { return *model.definition_; }
  static Model with_weights(Model model, Tensors weights);

  std::string title;         ///< For pages: the path of a model that was made from a file.
  OnnxOptions onnx_options;  ///< Likewise: what it was loaded with.
  bool is_inference_only = false;
  std::vector<graph::ModelInput> inputs;
  std::vector<std::shared_ptr<const StageDefinition>> stages;
  std::vector<std::filesystem::path> onnx_files;    ///< Those that the stages were loaded from.
  std::vector<std::filesystem::path> weight_files;  ///< And those of their adapters and OnnxOptions::weights.
  Tensors trained;                                  ///< Weights that replace their first values.
};

/// Runs `action`, and puts the stage's name before any error of its.
void with_stage_context(const Wiring& wiring, const std::function<void()>& action);

}  // namespace troupe::modeling
