#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace troupe {

/// A schedule on ranks that are all alike. docs/schedules.md has the kinds.
struct SimulationOptions {
  /// Of one micro-batch on one rank.
  struct Costs {
    double forward = 1;
    double input_gradient = 1;
    double weight_gradient = 1;
    double hop = 0;  ///< From one rank to the next.
  };

  std::string kind;                  ///< Such as "1f1b", "auto" for a search, or a CSV file.
  std::optional<int> ranks;          ///< 4, or as in the file.
  std::optional<int> micro_batches;  ///< Twice the ranks, or as in the file.
  std::optional<int> chunks;         ///< Stages on each rank.
  Costs costs;
  std::vector<double> activation_limits;  ///< In micro-batches: none, one for all ranks, or one for each.
  double kept_for_w = 1;                  ///< The share of the activations that the I pass leaves for W.

  std::filesystem::path csv;   ///< Where to write the schedule, in PyTorch's format.
  std::filesystem::path html;  ///< Where to write a page on it.
};

struct SimulationResult {
  double makespan = 0;  ///< From the first action's start to the last one's end.
  double span = 0;      ///< The longest that this takes on any one rank.
  double bubble_rate = 0;
  std::vector<double> peak_activations;  ///< By rank.
  std::string text;                      ///< For people: a drawing, and these figures.
};

/// Throws Refusal for a schedule that cannot run, or that goes over the limits.
SimulationResult simulate_schedule(const SimulationOptions& options);

}  // namespace troupe
