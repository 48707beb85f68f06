#include <algorithm>

#include "kernels/host/runs.h"
#include "kernels/host/tuned.h"
#include "kernels/portable/plan.h"

namespace troupe::kernels::host {
namespace {

/// Folds the rows under a window into one padded row, and then that row's taps, both a vector at a time.
class PoolKernel final : public TunedKernel {
 public:
  PoolKernel(const portable::PoolWork& work, Threads threads)
      : TunedKernel(threads),
        element_(work.element),
        reduction_(work.kind == Pool::Kind::sum ? Reduction::sum : Reduction::maximum),
        slide_(work.slide),
        width_(slide_.result.sizes[4]),
        span_((width_ - 1) * slide_.strides[4] + (slide_.size[4] - 1) * slide_.dilations[4] + 1) {}

  Bytes workspace() const override { return Bytes{3 * sizeof(float) * span_ * threads_.count()}; }

  void launch(const Arguments& arguments) const override {
    const std::int64_t rows = slide_.result.sizes[0] * slide_.result.strides[0] / width_;
    threads_.share(rows, span_ * slide_.size[2] * slide_.size[3], [&](Share share) {
      float* padded = floats(arguments.workspace) + share.member * 3 * span_;
      float* buffer = padded + span_;
      const Writer writer{element_, arguments.output};
      for (std::int64_t first = share.first * width_; first < share.end * width_; first += width_) {
        float* output = writer.place(first, buffer + span_);
        fold_rows(arguments.inputs[0], slide_.result.place(first), padded, buffer);
        fold_taps(padded, buffer, output);
        writer.write(vectors_, first, width_, output);
      }
    });
  }

 private:
  void fold_rows(std::byte* image, const portable::Place& spot, float* padded, float* buffer) const {
    auto identity = portable::identity_of<float>(reduction_, element_);
    vectors_.widen(ElementType::float32, reinterpret_cast<std::byte*>(&identity), 0, span_, padded);
    const std::int64_t first = std::max<std::int64_t>(slide_.padding[4], 0);
    const std::int64_t count = std::min(span_, slide_.padding[4] + slide_.image.sizes[4]) - first;
    if (count <= 0) return;
    for (std::int64_t tap = 0; tap < slide_.size[2] * slide_.size[3]; ++tap) {
      portable::Place pixel{{spot.of[0], spot.of[1], 0, 0, first - slide_.padding[4]}};
      const portable::Place offset{{0, 0, tap / slide_.size[3], tap % slide_.size[3]}};
      if (!slide_.find_pixel(spot, offset, pixel, 4)) continue;
      vectors_.widen(element_, advance(image, element_, slide_.image.offset(pixel)), slide_.image.strides[4],
                     count, buffer);
      vectors_.binary(function_of(reduction_), padded + first, buffer, count, padded + first);
    }
  }

  /// Folds a window at every position, and keeps those that the stride lands on.
  void fold_taps(float* padded, float* buffer, float* output) const {
    const std::int64_t positions = (width_ - 1) * slide_.strides[4] + 1;
    float* folded = padded;
    for (std::int64_t tap = 1; tap < slide_.size[4]; ++tap, folded = buffer) {
      vectors_.binary(function_of(reduction_), folded, padded + tap * slide_.dilations[4], positions, buffer);
    }
    vectors_.widen(ElementType::float32, reinterpret_cast<std::byte*>(folded), slide_.strides[4], width_,
                   output);
  }

  ElementType element_;
  Reduction reduction_;
  portable::Slide slide_;
  std::int64_t width_;
  std::int64_t span_;  ///< Of the padded row that the windows cover.
};

}  // namespace

std::unique_ptr<TunedKernel> tune_pool(const Call& call, Threads threads) {
  return std::make_unique<PoolKernel>(std::get<portable::PoolWork>(portable::plan(call, 1).at(0).work),
                                      threads);
}

}  // namespace troupe::kernels::host
