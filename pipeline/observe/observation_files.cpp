#include "pipeline/observe/observation_files.h"

#include "base/log.h"
#include "pipeline/observe/page.h"
#include "pipeline/observe/trace_file.h"

namespace troupe::pipeline {

ObservationFiles::ObservationFiles(const Observation& observation, std::string title)
    : title_(std::move(title)) {
  if (!observation.report.empty()) report_.emplace(observation.report);
  if (!observation.trace.empty()) trace_.emplace(observation.trace);
  if (!observation.html.empty()) page_.emplace(observation.html);
}

void ObservationFiles::write(const Report& report, const Recording& recording) {
  if (report_) report_->commit(to_json(report));
  if (report.measured && (trace_ || page_) && recording.spans().empty())
    log::warning("nothing was recorded, since no step or request fell within the capture window");
  write_trace(*report.model, recording);
  if (page_) page_->commit(to_html(report, recording, title_));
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
  trace_->commit(to_trace(model, recording));
}

}  // namespace troupe::pipeline
