#pragma once

#include <set>

#include "bindings.h"

// Keyword arguments have the names of the program's flags, with underscores.
namespace troupe::python {

class Keywords {
 public:
  explicit Keywords(nb::dict given) : given_(std::move(given)) {}

  void read(OnnxOptions& onnx);
  void read(PipelineOptions& options);
  void read(TrainingOptions& training);
  void read(ParameterGroup& group);
  void read(GeneratorOptions& limits);
  void read(GenerationOptions& generation);

  /// A Model, or else the path of a file that is loaded with `onnx`.
  static Model model_of(nb::handle source, const OnnxOptions& onnx);

  /// Raises TypeError for any that has not been read.
  void finish() const;

 private:
  /// Leaves `value` alone, and returns false, if the keyword is absent or None.
  template <class T>
  bool take(const char* name, T& value);

  /// Likewise through another type.
  template <class T, class Use>
  void take_as(const char* name, const Use& use);

  template <class T>
  void take_choice(const char* name, T& value, const std::map<std::string, T>& choices);

  nb::dict given_;
  std::set<std::string, std::less<>> read_;
};

/// Reads all that is given into these, and gives the model. The options for ONNX are only for a file.
template <class... Options>
Model read_for_inference(nb::handle source, const nb::dict& given, Options&... options) {
  Keywords keywords{given};
  OnnxOptions onnx{.inference_only = true};
  if (!nb::isinstance<Model>(source)) keywords.read(onnx);
  (keywords.read(options), ...);
  keywords.finish();
  return Keywords::model_of(source, onnx);
}

/// What is given counts over what a checkpoint has recorded.
Model read_for_training(nb::handle source, const nb::dict& given, PipelineOptions& options,
                        TrainingOptions& training);

std::vector<ParameterGroup> groups_of(const std::vector<nb::dict>& given);

/// From "cuda:0,cuda:1", or a list of such entries.
std::vector<Device> devices_of(nb::handle list);

}  // namespace troupe::python
