#include "pipeline/schedule/drawing.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace troupe::pipeline {
namespace {

constexpr int line_columns = 96;
constexpr int folds_max = 8;

std::string rank_line(const Timeline& timeline, std::size_t rank, const std::string& body) {
  const std::size_t digits = std::to_string(timeline.actions.size() - 1).size();
  return fmt::format("rank {:>{}} |{}\n", rank, digits, body.substr(0, body.find_last_not_of(' ') + 1));
}

/// The columns from `first` on. A label that starts on this line also ends on it.
std::string labelled_row(const std::vector<TimedAction>& row, double columns_per_time, int first, int last) {
  std::string body(last - first, '.');
  for (const auto& [action, start, end] : row) {
    const int from = static_cast<int>(std::lround(start * columns_per_time));
    const int to = static_cast<int>(std::lround(end * columns_per_time));
    for (int column = std::max(from, first); column < std::min(to, last); ++column)
      body[column - first] = ' ';
    if (from < first || from >= last || from == to) continue;
    const std::string label = to_string(action);
    body.replace(from - first, label.size(), label);
  }
  return body;
}

std::string draw_actions(const Timeline& timeline, double columns_per_time) {
  const int columns = static_cast<int>(std::lround(timeline.makespan * columns_per_time));
  std::string text;
  for (int first = 0; first < columns; first += line_columns) {
    const int last = std::min(columns, first + line_columns);
    text += fmt::format("time {:g} to {:g}\n", first / columns_per_time,
                        last == columns ? timeline.makespan : last / columns_per_time);
    for (std::size_t rank = 0; rank < timeline.actions.size(); ++rank) {
      text += rank_line(timeline, rank, labelled_row(timeline.actions[rank], columns_per_time, first, last));
    }
    text += '\n';
  }
  return text +
         "2F0 is stage 2, pass F, micro-batch 0. F forward, I input gradient, W weight gradient, B both, . "
         "idle\n";
}

std::string shaded_row(const std::vector<TimedAction>& row, double makespan) {
  std::vector<double> busy(line_columns);
  for (const TimedAction& timed : row) {
    const double from = timed.start / makespan * line_columns;
    const double to = timed.end / makespan * line_columns;
    for (int column = static_cast<int>(from); column < to; ++column) {
      busy[column] += std::min<double>(to, column + 1) - std::max<double>(from, column);
    }
  }
  std::string body;
  for (const double share : busy)
    body += share >= 0.95 ? '#' : share >= 0.5 ? '+' : share >= 0.05 ? '-' : '.';
  return body;
}

std::string draw_shares(const Timeline& timeline) {
  std::string text = fmt::format("time 0 to {:g}\n", timeline.makespan);
  for (std::size_t rank = 0; rank < timeline.actions.size(); ++rank) {
    text += rank_line(timeline, rank, shaded_row(timeline.actions[rank], timeline.makespan));
  }
  return text + "\n# busy, + mostly busy, - mostly idle, . idle\n";
}

}  // namespace

std::string draw(const Timeline& timeline) {
  if (timeline.makespan == 0) return "The schedule takes no time.\n";
  double shortest = timeline.makespan;
  std::size_t widest = 0;
  for (const auto& row : timeline.actions) {
    for (const auto& [action, start, end] : row) {
      if (end > start) shortest = std::min(shortest, end - start);
      widest = std::max(widest, to_string(action).size());
    }
  }
  const double columns_per_time = (widest + 1) / shortest;
  const bool is_short = timeline.makespan * columns_per_time <= line_columns * folds_max;
  return is_short ? draw_actions(timeline, columns_per_time) : draw_shares(timeline);
}

}  // namespace troupe::pipeline
