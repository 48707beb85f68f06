#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "graph/model.h"
#include "troupe/onnx_options.h"

namespace troupe::graph {

struct LoadOptions {
  /// Unset for a model that is only served. Otherwise its parameters are the exported module's, as far as the
  /// file tells. If it is true, one that the exporter stored twice, perhaps transposed, is one again; if not,
  /// the copies stay apart. That compares the weights, so files that are missing tie nothing.
  std::optional<bool> tie_copies;

  /// Globs that settle what the file leaves open about shared weights. A tie that stays open is not refused
  /// here, but becomes its parameters' Provenance::obstacle.
  std::vector<std::string> tie;
  std::vector<std::string> untie;

  // As in OnnxOptions.
  LoraOptions lora;
  std::filesystem::path adapter;
  Quantization quantize = Quantization::none;
  Dataset weights;
};

/// Reads an ONNX file's graph, and leaves its weights on disk. If it has tensors or inputs that troupe cannot
/// hold, one Refusal names the file and lists all that is not supported in it. Operators are judged by
/// Model::check_support.
std::shared_ptr<const Model> load_onnx(const std::filesystem::path& path, const LoadOptions& options = {});

/// Streams a parameter's bytes, of the type that the model gives it, in ascending parts.
using TrainedBytes = std::function<void(const memory::ByteSink& sink)>;

/// Gives an empty function for a parameter that is unchanged.
using TrainedContents = std::function<TrainedBytes(ParameterIndex parameter)>;

/// For ONNX's `pipeline_stage`. Loading the file gives the cuts back, as Model::cuts.
struct StageAnnotation {
  std::vector<int> stage_of_node;
  std::vector<std::string> devices;
};

struct SaveOptions {
  /// A model that would be larger keeps its weights in a data file beside it. Protobuf stops at 2 GiB.
  Bytes single_file_max{2'000'000'000};

  /// An annotated file is the same model as before, so `for_inference` does not apply to it.
  std::optional<StageAnnotation> stages;

  /// Turns dropout off, and has batch normalisation use its running statistics.
  bool for_inference = true;
};

/// Writes the graph that `load_onnx` read into `model`, with new weights and any adapters. Each TrainedBytes
/// is called once, on the calling thread. The file appears whole or not at all, and may be the one that was
/// loaded.
void save_onnx(const Model& model, const std::filesystem::path& path, const TrainedContents& contents,
               const SaveOptions& options = {});

/// Writes what has changed, with any adapters merged, as the exported module's state dict would hold it.
void save_state_dict(const Model& model, const std::filesystem::path& path, const TrainedContents& contents);

/// Writes PEFT's folder.
void save_adapter(const Model& model, const std::filesystem::path& folder, const TrainedContents& contents);

/// These throw the Refusal that saving would, and read no contents.
void check_state_dict(const Model& model, const TrainedContents& contents);
void check_adapter(const Model& model, const std::filesystem::path& folder, const TrainedContents& contents);

/// By node, its key in ONNX Runtime's node statistics: its name, and a hash of its inputs' and outputs'.
std::vector<std::string> node_statistics_keys(const Model& model);

}  // namespace troupe::graph
