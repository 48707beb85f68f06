#include "pipeline/report/observation_files.h"

#include "base/log.h"
#include "pipeline/report/page.h"
#include "pipeline/report/trace_file.h"

namespace troupe::pipeline {

ObservationFiles::ObservationFiles(const Observation& observation, std::string title)
    : title_(std::move(title)) {
  if (!observation.trace.empty()) trace_.emplace(observation.trace);
  if (!observation.html.empty()) page_.emplace(observation.html);
}

void ObservationFiles::write(const Report& report, const Recording& recording) {
  if (report.measured && (trace_ || page_) && recording.spans().empty())
    log::warning("nothing was recorded, since no step or request fell within the capture window");
  write_trace(*report.model, recording);
  if (page_) {
    page_->write(0, to_html(report, recording, title_));
    page_->commit();
  }
}

void ObservationFiles::salvage(const graph::Model& model, const Recording& recording) try {
  if (!recording.spans().empty()) write_trace(model, recording);
} catch (const Error& error) {
  log::warning("the trace was not written: {}", error.what());
}

void ObservationFiles::write_trace(const graph::Model& model, const Recording& recording) {
  if (!trace_) return;
  if (recording.dropped_count() > 0)
    log::info("the trace holds only the end of the run; --capture chooses other steps");
  trace_->write(0, to_trace(model, recording));
  trace_->commit();
}

}  // namespace troupe::pipeline
