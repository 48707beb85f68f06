#pragma once

#include "pipeline/api/body.h"
#include "troupe/pipeline_options.h"

namespace troupe::api {

/// An output that may have fewer rows than its shape comes with a second one, of this prefix and its name,
/// which counts them.
inline constexpr std::string_view row_count_prefix = "troupe.rows/";

/// A Model's stages as one model for the planner. Any of their tensors can be asked for as an output.
class Assembly final : public graph::Model {
 public:
  struct Part {
    std::shared_ptr<const Body> body;
    graph::Origin first_node = 0;
    std::vector<graph::ParameterIndex> parameters;  ///< By place in the body's.
  };

  /// Throws Refusal for wrong wiring.
  Assembly(const Definition& definition, bool for_training);

  graph::Graph lower(const graph::Binding& binding) const override;
  void check_weights() const override;

  /// Throws Refusal for a pin beyond the devices, for types and shapes that do not suit the stages, and for a
  /// trace or a page that would replace one of the model's files.
  void check(const PipelineOptions& options, std::size_t device_count) const;

  /// The types of the wanted tensors for some inputs that suit, which are `shapes` as far as those go. Gives
  /// nothing if an input's value decides them.
  std::optional<io::TensorTypes> probe(const Shapes& shapes, const std::vector<std::string>& wanted) const;

  std::vector<Part> parts;
  std::vector<std::filesystem::path> onnx_files;
  bool training;
  bool is_trained;             ///< A Trainer gave it, so it is served and saved for inference.
  std::vector<bool> replaced;  ///< By parameter: whether the definition has trained values for it.

 private:
  void add_part(const std::shared_ptr<const Body>& body,
                std::map<std::string, graph::ParameterIndex>& indices);
};

}  // namespace troupe::api
