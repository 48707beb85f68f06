// The schedules that each rank can write down alone, as phases of warm-up, steady work and cool-down.

#include <algorithm>
#include <deque>
#include <utility>

#include "pipeline/schedule/kinds.h"

namespace troupe::pipeline::kinds {
namespace {

/// Writes one rank's actions, giving each pass of each chunk its next micro-batch.
///
/// Micro-batches past the last are left out. That removes waits and adds none, so a pattern that needs many
/// micro-batches serves for fewer too.
class RowWriter {
 public:
  RowWriter(int micro_batches, std::vector<int> stage_of_chunk)
      : micro_batches_(micro_batches),
        stage_of_chunk_(std::move(stage_of_chunk)),
        forwards_(stage_of_chunk_.size()),
        backwards_(stage_of_chunk_.size()) {}

  void forward(int chunk = 0) { write({stage_of_chunk_[chunk], Pass::forward, forwards_[chunk]++}); }
  void backward(int chunk = 0) { write({stage_of_chunk_[chunk], Pass::backward, backwards_[chunk]++}); }

  /// Leaves the weight gradient pending.
  void input_gradient(int chunk = 0) {
    pending_.push_back({stage_of_chunk_[chunk], Pass::weight_gradient, backwards_[chunk]});
    write({stage_of_chunk_[chunk], Pass::input_gradient, backwards_[chunk]++});
  }

  /// The oldest pending weight gradient, or that of one chunk.
  void weight_gradient() { write_pending(pending_.begin()); }
  void weight_gradient(int chunk) {
    write_pending(std::ranges::find(pending_, stage_of_chunk_[chunk], &Action::stage));
  }

  void both_gradients(int chunk) {
    input_gradient(chunk);
    weight_gradient(chunk);
  }

  std::vector<Action> finish() {
    while (!pending_.empty()) weight_gradient();
    return std::move(row_);
  }

 private:
  void write(const Action& action) {
    if (action.micro_batch < micro_batches_) row_.push_back(action);
  }

  void write_pending(const std::deque<Action>::iterator& pending) {
    write(*pending);
    pending_.erase(pending);
  }

  int micro_batches_;
  std::vector<int> stage_of_chunk_;
  std::vector<int> forwards_;
  std::vector<int> backwards_;
  std::deque<Action> pending_;
  std::vector<Action> row_;
};

/// A rank's chunks are its stages, in ascending order.
template <class Write>
Rows write_rows(const ScheduleSize& size, const std::vector<int>& rank_of_stage, const Write& write) {
  std::vector<std::vector<int>> stages(size.ranks);
  for (int stage = 0; const int rank : rank_of_stage) stages[rank].push_back(stage++);
  Rows rows;
  for (int rank = 0; rank < size.ranks; ++rank) {
    RowWriter row(size.micro_batches, std::move(stages[rank]));
    write(row, rank);
    rows.push_back(row.finish());
  }
  return rows;
}

// The two chunks of a rank in a V: on the way down the ranks, and on the way back up.
constexpr int down = 0;
constexpr int up = 1;

template <class Step>
void repeat(int count, const Step& step) {
  for (int done = 0; done < count; ++done) step();
}

/// 1F1B with `depth` times the warm-up, whose weight gradients lag so as to fill the cool-down.
Rows zero_bubble(const ScheduleSize& size, int depth) {
  return write_rows(size, looped_placement(size.ranks, size.chunks), [&](RowWriter& row, int rank) {
    repeat(depth * (size.ranks - 1 - rank), [&] { row.forward(); });
    for (int step = 0; step < size.micro_batches; ++step) {
      row.forward();
      row.input_gradient();
      if (step >= depth * rank) row.weight_gradient();
    }
  });
}

}  // namespace

Rows breadth_first(const ScheduleSize& size) {
  return write_rows(size, looped_placement(size.ranks, size.chunks), [&](RowWriter& row, int /*rank*/) {
    for (int chunk = 0; chunk < size.chunks; ++chunk) repeat(size.micro_batches, [&] { row.forward(chunk); });
    for (int chunk = size.chunks; chunk-- > 0;) repeat(size.micro_batches, [&] { row.backward(chunk); });
  });
}

Rows one_forward_one_backward(const ScheduleSize& size) {
  return write_rows(size, looped_placement(size.ranks, size.chunks), [&](RowWriter& row, int rank) {
    repeat(size.ranks - 1 - rank, [&] { row.forward(); });
    repeat(size.micro_batches, [&] {
      row.forward();
      row.backward();
    });
  });
}

Rows interleaved(const ScheduleSize& size) {
  // A round of micro-batches passes through one chunk before the rank turns to the next. A round shorter than
  // the pipeline would stall it, so a remainder is spread over the rounds.
  const int rounds = std::max(1, size.micro_batches / size.ranks);
  const auto length_of = [&](int round) { return (size.micro_batches + rounds - 1 - round) / rounds; };
  std::vector<int> turns;
  for (int round = 0; round < rounds; ++round) {
    for (int chunk = 0; chunk < size.chunks; ++chunk) turns.insert(turns.end(), length_of(round), chunk);
  }
  const int steps = static_cast<int>(turns.size());
  return write_rows(size, looped_placement(size.ranks, size.chunks), [&](RowWriter& row, int rank) {
    const int warm_up = (size.chunks - 1) * length_of(0) + 2 * (size.ranks - 1 - rank);
    for (int step = 0; step < steps + warm_up; ++step) {
      if (step < steps) row.forward(turns[step]);
      if (step >= warm_up) row.backward(size.chunks - 1 - turns[step - warm_up]);
    }
  });
}

Rows zero_bubble_h1(const ScheduleSize& size) { return zero_bubble(size, 1); }
Rows zero_bubble_h2(const ScheduleSize& size) { return zero_bubble(size, 2); }

Rows zero_bubble_v(const ScheduleSize& size) {
  const int micro_batches = std::max(size.micro_batches, 2 * size.ranks - 1);
  return write_rows(size, v_placement(size.ranks), [&](RowWriter& row, int rank) {
    const int to_turn = size.ranks - rank;
    repeat(2 * to_turn - 1, [&] { row.forward(down); });
    repeat(rank, [&] {
      row.forward(up);
      row.forward(down);
    });
    repeat(to_turn, [&] {
      row.forward(up);
      row.both_gradients(up);
    });
    repeat(micro_batches - size.ranks, [&] {
      row.forward(down);
      row.both_gradients(down);
      row.forward(up);
      row.both_gradients(up);
    });
    repeat(rank, [&] {
      row.input_gradient(down);
      row.input_gradient(up);
    });
    repeat(to_turn, [&] {
      row.input_gradient(down);
      row.weight_gradient(down);
    });
    repeat(rank, [&] { row.weight_gradient(up); });
  });
}

Rows dual_pipe_v(const ScheduleSize& size) {
  const int micro_batches = std::max(size.micro_batches, 2 * size.ranks);
  return write_rows(size, v_placement(size.ranks), [&](RowWriter& row, int rank) {
    const int below = size.ranks - 1 - rank;
    repeat(2 * below, [&] { row.forward(down); });
    repeat(rank + 1, [&] {
      row.forward(down);
      row.forward(up);
    });
    repeat(below, [&] {
      row.both_gradients(up);
      row.forward(up);
    });
    repeat(micro_batches - size.ranks, [&] {
      row.forward(down);
      row.backward(up);
      row.forward(up);
      row.backward(down);
    });
    // The later half of the cool-down puts off its weight gradients.
    for (int step = 0; step < 2 * (rank + 1); ++step) {
      const int chunk = step % 2 == 0 ? up : down;
      step <= rank ? row.backward(chunk) : row.input_gradient(chunk);
    }
    repeat(below, [&] {
      row.weight_gradient();
      row.input_gradient(down);
    });
  });
}

}  // namespace troupe::pipeline::kinds
