#include "graph/gradient_sum.h"

#include <algorithm>
#include <map>
#include <utility>

#include "graph/inspect.h"

namespace troupe::graph {
namespace {

/// Parts that follow each other along an axis without overlap.
class DisjointRun {
 public:
  explicit DisjointRun(std::int64_t axis) : axis_(axis) {}

  std::int64_t end() const { return end_; }

  void append(std::int64_t start, Value part) {
    fill_to(start, part);
    parts_.push_back(part);
    end_ += part.size(axis_);
  }

  Value finish(std::int64_t size) {
    fill_to(size, parts_.front());
    return concat(parts_, axis_);
  }

 private:
  void fill_to(std::int64_t end, Value like) {
    const TensorType gap{like.element(), with_size(like.shape(), axis_, end - end_)};
    if (end > end_) parts_.push_back(full(like.builder(), gap, 0));
    end_ = end;
  }

  std::int64_t axis_;
  std::int64_t end_ = 0;
  std::vector<Value> parts_;
};

/// The sum of pieces in a tensor of `shape`, all of which they span along the axes before `axis`.
Value join_pieces(const std::vector<GradientSum::Piece>& pieces, const Shape& shape, std::int64_t axis) {
  if (pieces.size() == 1) {
    const auto& [start, gradient] = pieces.front();
    return pad(gradient, scalar_like(gradient, 0), shape, start);
  }
  std::optional<Value> total;
  if (axis == std::ssize(shape)) {
    for (const auto& piece : pieces) accumulate(total, piece.gradient);
    return *total;
  }

  std::map<std::pair<std::int64_t, std::int64_t>, std::vector<GradientSum::Piece>> by_extent;
  for (GradientSum::Piece piece : pieces) {
    const std::pair extent{std::exchange(piece.start[axis], 0), piece.gradient.size(axis)};
    by_extent[extent].push_back(std::move(piece));
  }
  std::vector<DisjointRun> runs;
  for (const auto& [extent, group] : by_extent) {
    const std::int64_t start = extent.first;
    auto run = std::ranges::find_if(runs, [&](const DisjointRun& open) { return open.end() <= start; });
    if (run == runs.end()) run = runs.emplace(run, axis);
    run->append(start, join_pieces(group, with_size(shape, axis, extent.second), axis + 1));
  }
  for (DisjointRun& run : runs) accumulate(total, run.finish(shape[axis]));
  return *total;
}

}  // namespace

void GradientSum::add(Value gradient) {
  last_reader_ = gradient.builder().origin();
  accumulate(total_, gradient);
}

void GradientSum::add_slice(Slice where, Value gradient) {
  last_reader_ = gradient.builder().origin();
  for (std::int64_t axis = 0; axis < gradient.rank(); ++axis) {
    if (where.step[axis] > 0) continue;
    gradient = flip(gradient, axis);
    where.start[axis] += (gradient.size(axis) - 1) * where.step[axis];
    where.step[axis] *= -1;
  }
  if (std::ranges::count(where.step, 1) == gradient.rank()) {
    pieces_.push_back({std::move(where.start), gradient});
  } else {
    add(pad(gradient, scalar_like(gradient, 0), shape_, where.start, where.step));
  }
}

Value GradientSum::finish() && {
  (total_ ? *total_ : pieces_.front().gradient).builder().set_origin(last_reader_, true);
  if (!pieces_.empty()) add(join_pieces(pieces_, shape_, 0));
  return *total_;
}

}  // namespace troupe::graph
