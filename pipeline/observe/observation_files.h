#pragma once

#include "io/file.h"
#include "pipeline/observe/report.h"
#include "pipeline/runtime/stage/observer.h"

namespace troupe::pipeline {

/// The report, the trace and the page, if they are asked for. They are opened before the work, so that a bad
/// path costs none, and each appears whole or not at all.
class ObservationFiles {
 public:
  /// `title` heads the page.
  ObservationFiles(const Observation& observation, std::string title);

  const std::string& title() const { return title_; }
  bool wants_any() const { return report_ || trace_ || page_; }

  /// Call it once, when the work is over.
  void write(const Report& report, const Recording& recording = {});

  /// In its place, if the work has failed: the trace alone, of what ran. It only warns if it cannot.
  void salvage(const graph::Model& model, const Recording& recording);

 private:
  void write_trace(const graph::Model& model, const Recording& recording);

  std::string title_;
  std::optional<io::OutputFile> report_;
  std::optional<io::OutputFile> trace_;
  std::optional<io::OutputFile> page_;
};

}  // namespace troupe::pipeline
