#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/host/runs.h"
#include "kernels/host/tuned.h"
#include "kernels/portable/plan.h"

namespace troupe::kernels::host {
namespace {

using portable::Buffers;

template <class Bits>
void copy_strided(std::byte* from, std::int64_t from_stride, std::int64_t count, std::byte* to,
                  std::int64_t to_stride) {
  for (std::int64_t i = 0; i < count; ++i)
    portable::at<Bits>(to, i * to_stride) = portable::at<Bits>(from, i * from_stride);
}

/// Follows the portable plan, but a row at a time instead of an element.
class MoveKernel final : public TunedKernel {
 public:
  MoveKernel(const Call& call, Threads threads)
      : TunedKernel(threads), element_(call.output.element), steps_(portable::plan(call, 1)) {}

  void launch(const Arguments& arguments) const override {
    for (const portable::Step& step : steps_) {
      const Buffers buffers = step.bind(arguments);
      if (step.is_idle_in_place && buffers.inputs[0] == buffers.output) continue;
      if (const auto* copying = std::get_if<portable::CopyWork>(&step.work)) {
        copy(*copying, buffers, step.count);
      } else if (const auto* gathering = std::get_if<portable::GatherWork>(&step.work)) {
        gather(*gathering, buffers, step.count);
      } else {
        scatter(std::get<portable::ScatterWork>(step.work), buffers);
      }
    }
  }

 private:
  /// Shares out `count` positions, and calls `body(first, length)` on each piece of a row.
  template <class Body>
  void for_rows(std::int64_t count, std::int64_t row_length, std::int64_t cost, const Body& body) const {
    threads_.share(count, cost, [&](Share share) {
      for (std::int64_t first = share.first; first < share.end;) {
        const std::int64_t length = std::min(row_length - first % row_length, share.end - first);
        body(first, length);
        first += length;
      }
    });
  }

  void copy_row(std::byte* from, std::int64_t from_stride, std::int64_t count, std::byte* to,
                std::int64_t to_stride) const {
    if (from_stride == 1 && to_stride == 1) {
      std::memcpy(to, from, count * byte_width(element_));
      return;
    }
    if (element_ == ElementType::float32 && to_stride == 1) {
      return vectors_.widen(element_, from, from_stride, count, floats(to));
    }
    switch (byte_width(element_)) {
      case 1: return copy_strided<std::uint8_t>(from, from_stride, count, to, to_stride);
      case 2: return copy_strided<std::uint16_t>(from, from_stride, count, to, to_stride);
      case 4: return copy_strided<std::uint32_t>(from, from_stride, count, to, to_stride);
      default: return copy_strided<std::uint64_t>(from, from_stride, count, to, to_stride);
    }
  }

  void copy(const portable::CopyWork& work, const Buffers& buffers, std::int64_t count) const {
    const portable::Walk<2>& walk = work.walk;
    std::byte* from = advance(buffers.inputs[0], element_, work.first[0]);
    std::byte* to = advance(buffers.output, element_, work.first[1]);
    if (element_ == ElementType::float32 && walk.rank() > 1 && walk.stride(0) > 1 && walk.stride(0, 1) == 1 &&
        walk.stride(1) == 1) {
      return transpose(walk, floats(from), floats(to), count);
    }
    for_rows(count, walk.size(), 1, [&](std::int64_t first, std::int64_t length) {
      const portable::Offsets<2> offsets = walk(first);
      copy_row(advance(from, element_, offsets[0]), walk.stride(0), length, advance(to, element_, offsets[1]),
               walk.stride(1));
    });
  }

  /// In bands a cache line high, so that each line that is read is used whole.
  void transpose(const portable::Walk<2>& walk, const float* from, float* to, std::int64_t count) const {
    constexpr std::int64_t band = 16;
    for_rows(count / walk.size(), walk.size(1), walk.size(), [&](std::int64_t first, std::int64_t rows) {
      for (std::int64_t row = 0; row < rows; row += band) {
        const portable::Offsets<2> offsets = walk((first + row) * walk.size());
        vectors_.transpose(from + offsets[0], walk.stride(0), walk.size(), std::min(band, rows - row),
                           to + offsets[1], walk.stride(1, 1));
      }
    });
  }

  void gather(const portable::GatherWork& work, const Buffers& buffers, std::int64_t count) const {
    const bool shares_index = work.walk.stride(1) == 0;
    for_rows(count, shares_index ? work.walk.size() : 1, 1, [&](std::int64_t first, std::int64_t length) {
      if (length == 1) return work.item<void>(buffers, first);
      const portable::Offsets<2> offsets = work.walk(first);
      std::int64_t chosen = portable::at<std::int64_t>(buffers.inputs[1], offsets[1]);
      std::byte* to = advance(buffers.output, element_, first);
      if (buffers.admit(chosen, work.size, work.wraps)) {
        copy_row(advance(buffers.inputs[0], element_, offsets[0] + chosen * work.stride), work.walk.stride(0),
                 length, to, 1);
      } else {
        std::memset(to, 0, length * byte_width(element_));
      }
    });
  }

  void scatter(const portable::ScatterWork& work, const Buffers& buffers) const {
    const portable::Walk<3>& walk = work.walk;
    const bool by_rows = element_ == ElementType::float32 && work.reduction != Reduction::replace &&
                         walk.stride(0) == 1 && walk.stride(1) == 0 && walk.stride(2) == 1;
    for_rows(work.lines, by_rows ? walk.size() : 1, work.length,
             [&](std::int64_t first, std::int64_t length) {
               if (length == 1) return work.item<float>(buffers, first);
               const portable::Offsets<3> line = walk(first);
               for (std::int64_t i = 0; i < work.length; ++i) {
                 std::int64_t chosen =
                     portable::at<std::int64_t>(buffers.inputs[1], line[1] + i * work.strides[1]);
                 if (!buffers.admit(chosen, work.size, true)) continue;
                 float* target = floats(buffers.output) + line[0] + chosen * work.strides[0];
                 const float* updates = floats(buffers.inputs[2]) + line[2] + i * work.strides[2];
                 vectors_.binary(function_of(work.reduction), target, updates, length, target);
               }
             });
  }

  ElementType element_;
  std::vector<portable::Step> steps_;
};

}  // namespace

std::unique_ptr<TunedKernel> tune_move(const Call& call, Threads threads) {
  if (std::holds_alternative<Scatter>(call.primitive) && !is_single(call.output.element)) return nullptr;
  return std::make_unique<MoveKernel>(call, threads);
}

}  // namespace troupe::kernels::host
