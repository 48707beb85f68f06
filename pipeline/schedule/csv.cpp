#include "pipeline/schedule/csv.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <optional>
#include <utility>

#include "base/errors.h"
#include "base/text.h"
#include "io/file.h"
#include "pipeline/schedule/verifier.h"

namespace troupe::pipeline {
namespace {

/// Counted from 1, as a spreadsheet does.
struct CellPlace {
  int row = 0;
  int column = 0;

  std::string text() const { return fmt::format("row {}, column {}", row, column); }
};

/// No action holds a comma, semicolon or tab outside brackets, so any of them ends a cell.
std::vector<std::string_view> cells_of(std::string_view line) {
  std::vector<std::string_view> cells;
  std::size_t start = 0;
  bool in_pair = false;
  for (std::size_t at = 0; at < line.size(); ++at) {
    if (line[at] == '(' || line[at] == ')') in_pair = line[at] == '(';
    if (line[at] == ',' || (!in_pair && (line[at] == ';' || line[at] == '\t'))) {
      cells.push_back(line.substr(start, at - start));
      start = at + 1;
      in_pair = false;
    }
  }
  cells.push_back(line.substr(start));
  return cells;
}

std::string_view unquoted(std::string_view cell) {
  cell = trim(cell);
  if (cell.size() < 2 || cell.front() != '"' || cell.back() != '"') return cell;
  return trim(cell.substr(1, cell.size() - 2));
}

/// Takes the digits at the start of `text`.
std::optional<int> take_number(std::string_view& text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || text.front() == '-') return std::nullopt;
  text.remove_prefix(end - text.data());
  return number;
}

std::optional<Action> parse_action(std::string_view text) {
  const auto stage = take_number(text);
  const std::size_t pass =
      text.empty() ? std::string_view::npos : std::string_view{"fiwb"}.find(text.front());
  if (!stage || pass == std::string_view::npos) return std::nullopt;
  text.remove_prefix(1);
  const auto micro_batch = take_number(text);
  if (!micro_batch || !text.empty()) return std::nullopt;
  return Action{*stage, static_cast<Pass>(pass), *micro_batch};
}

/// Transfers and sharding steps, which PyTorch adds when it lowers a schedule and troupe derives for itself.
bool is_lowered_step(std::string_view text) {
  constexpr std::array<std::string_view, 10> steps{"send_f",      "recv_f",          "send_b",  "recv_b",
                                                   "wait_send_f", "wait_send_b",     "unshard", "reshard",
                                                   "reduce_grad", "wait_reduce_grad"};
  return take_number(text) &&
         std::ranges::count(steps, text.substr(0, text.find_last_not_of("0123456789") + 1)) > 0;
}

/// The actions of a cell in lower case, or nothing if it is malformed.
std::optional<std::vector<Action>> parse_cell(std::string_view cell) {
  if (cell.empty() || is_lowered_step(cell)) return std::vector<Action>{};
  constexpr std::string_view pair_end = ")overlap_f_b";
  std::vector<std::string_view> parts{cell};
  if (cell.starts_with('(') && cell.ends_with(pair_end)) {
    parts = split(cell.substr(1, cell.size() - 1 - pair_end.size()), ';');
    if (parts.size() != 2) return std::nullopt;
  }
  std::vector<Action> actions;
  for (const std::string_view part : parts) {
    const auto action = parse_action(trim(part));
    if (!action) return std::nullopt;
    actions.push_back(*action);
  }
  return actions;
}

/// Enough of a cell to recognise it by, cut between two characters of UTF-8.
std::string_view start_of(std::string_view cell) {
  std::size_t length = 60;
  while (length < cell.size() && (cell[length] & 0xc0) == 0x80) ++length;
  return cell.substr(0, length);
}

/// Fills in the actions, and returns the place of each.
std::vector<std::vector<CellPlace>> read_rows(std::string_view text, Schedule& schedule) {
  std::vector<std::vector<CellPlace>> places;
  for (CellPlace place; const std::string_view line : split(text, '\n')) {
    place = {.row = place.row + 1};
    std::vector<Action> row;
    std::vector<CellPlace> row_places;
    for (const std::string_view padded : cells_of(line)) {
      ++place.column;
      const std::string_view cell = unquoted(padded);
      const auto actions = parse_cell(lower_case(cell));
      if (!actions) {
        refuse("{}: {}: {} is not an action; write stage, F, I, W or B, and micro-batch, as in 2F0",
               schedule.name, place.text(), quote(start_of(cell)));
      }
      row.insert(row.end(), actions->begin(), actions->end());
      row_places.resize(row.size(), place);
    }
    if (row.empty()) continue;
    schedule.actions.push_back(std::move(row));
    places.push_back(std::move(row_places));
  }
  return places;
}

/// A file does not state its size. Going by what most of it says makes a stray cell the fault, not the rest.
void infer_size(Schedule& schedule) {
  std::map<std::pair<int, int>, int> forwards;  // By stage and rank.
  for (int rank = 0; rank < schedule.rank_count(); ++rank) {
    for (const Action& action : schedule.actions[rank]) {
      if (action.pass == Pass::forward) ++forwards[{action.stage, rank}];
    }
  }
  std::vector<int> counts;  // By stage, up to the first that no row has.
  for (const auto& [place, count] : forwards) {
    const auto [stage, rank] = place;
    if (stage > std::ssize(counts)) {
      if (count == 1) break;
      refuse("{}: stage {} is missing: no row has its forwards", schedule.name, counts.size());
    }
    if (stage == std::ssize(counts)) {
      counts.push_back(count);
      schedule.rank_of_stage.push_back(rank);
    } else if (count > counts.back()) {
      counts.back() = count;
      schedule.rank_of_stage.back() = rank;
    }
  }
  if (counts.empty()) refuse("{}: 0F0 is missing; each row lists one rank's actions", schedule.name);
  std::ranges::sort(counts);
  schedule.micro_batch_count = counts[counts.size() / 2];
}

}  // namespace

bool names_schedule_file(std::string_view argument) {
  return argument.find_first_of("./") != std::string_view::npos;
}

Schedule parse_schedule_csv(std::string_view text, std::string name) {
  Schedule schedule{.name = std::move(name)};
  const auto places = read_rows(text, schedule);
  infer_size(schedule);
  verify(schedule, [&](int rank, std::size_t index) { return places[rank][index].text(); });
  return schedule;
}

Schedule read_schedule_csv(const std::filesystem::path& path) {
  return parse_schedule_csv(io::read_text(path), printable(path.string()));
}

std::string to_csv(const Schedule& schedule) {
  std::string text;
  for (const std::vector<Action>& row : schedule.actions) {
    for (const Action& action : row) text += (&action == row.data() ? "" : ",") + to_string(action);
    text += '\n';
  }
  return text;
}

}  // namespace troupe::pipeline
