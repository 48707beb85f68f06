#pragma once

#include "pipeline/train/trainer.h"

// Writing the trained model. Each gives the path that it wrote.
namespace troupe::pipeline {

/// Replaces what is there.
std::filesystem::path save_result(const Objective& objective, Trainer& trainer,
                                  const std::filesystem::path& path);

/// Replaces nothing: "a.onnx" is followed by "a-2.onnx".
std::filesystem::path save_new_result(const Objective& objective, Trainer& trainer,
                                      const std::filesystem::path& path);

/// For a job that has not finished. If a file is at `path`, it is left, and "a.onnx" becomes
/// "a.stopped.onnx".
std::filesystem::path save_unfinished_result(const Objective& objective, Trainer& trainer,
                                             const std::filesystem::path& path);

}  // namespace troupe::pipeline
