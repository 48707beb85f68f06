#pragma once

#include "pipeline/runtime/stage/recording.h"
#include "pipeline/schedule/simulator.h"

namespace troupe::pipeline {

/// What each device does and holds during one step, or one stretch of serving. Times start at 0.
struct Chart {
  struct Bar {
    int stage = 0;
    std::optional<Pass> pass;  ///< Absent for the optimizer's update.
    std::int64_t micro_batch = 0;
    double start = 0;
    double end = 0;
    TraceContext::Kind kind = TraceContext::Kind::request;
  };

  struct Row {
    std::vector<Bar> bars;                          ///< In order.
    std::vector<std::pair<double, double>> memory;  ///< From each time on, the amount in use.

    double busy() const;
  };

  std::vector<Row> rows;  ///< By rank.

  double length() const;

  /// Each stage's mean times. A whole backward pass counts as half I and half W.
  Costs mean_costs(int stage_count) const;
};

/// "cpu 1", "cuda:0", or "cuda:0 (2)" for a GPU's second entry.
std::vector<std::string> device_names(const Plan& plan);

/// The spans to draw, all of the latest plan: the step of median length, or else the latest requests.
std::vector<const Span*> typical_spans(const Recording& recording);

/// In seconds and bytes. There is at least one span.
Chart measured_chart(std::span<const Span* const> spans);

/// What the planner expects of these programs: one for each micro-batch, and perhaps then the update.
Chart predicted_chart(const Plan& plan, std::span<const SharedProgram> programs);

/// In the units of `costs`.
Chart simulated_chart(const Timeline& timeline, const Costs& costs);

}  // namespace troupe::pipeline
