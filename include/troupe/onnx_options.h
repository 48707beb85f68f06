#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "troupe/dataset.h"

namespace troupe {

/// Low-rank adapters. A product with a weight W gains a branch, as if it were with W + (alpha / rank) B A.
struct LoraOptions {
  int rank = 0;                 ///< 0 adds none.
  std::optional<double> alpha;  ///< By default the rank.

  /// Globs over modules' paths, their endings and nodes' names. By default all but the output projection.
  std::vector<std::string> targets;

  std::optional<double> dropout;  ///< On the branch's input, in training. By default 0, or the adapter's own.
};

enum class Quantization : unsigned char { none, int8, int4 };

struct OnnxOptions {
  /// Makes one weight of a parameter that the exporter stored twice, so that training keeps the copies equal.
  bool tie_copies = true;

  /// Globs over weights' names and module paths. They settle whether equal weights are one, where the file
  /// does not say. A Trainer refuses what stays open; a Pipeline does not care.
  std::vector<std::string> tie;
  std::vector<std::string> untie;

  /// Skips the search for tied weights, which reads them. A Trainer refuses such a model.
  bool inference_only = false;

  /// A Trainer then trains only the adapters, and what TrainingOptions::trainable adds.
  LoraOptions lora;

  /// A folder of PEFT's, whose adapters take the place of new ones.
  std::filesystem::path adapter;

  /// Packs the matrices that are not trained, as they load.
  Quantization quantize = Quantization::none;

  /// For a graph that comes without its weights. If there are any, the location of each initializer's
  /// external data names one of these tensors, and no file.
  Dataset weights;
};

}  // namespace troupe
