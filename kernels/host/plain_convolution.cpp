#include "kernels/host/plain_convolution.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "kernels/epilogue.h"
#include "kernels/host/blocks.h"

// A convolution is the product of the weights [features, channels * taps] with the image's windows. The
// weights are read where they lie, the windows are packed straight from the image, and the result needs no
// reordering.
namespace troupe::kernels::host {
namespace {

/// A task is some features of one image, at the spots of one block.
class WindowProductKernel final : public TunedKernel {
 public:
  WindowProductKernel(const PlainConvolution& convolution, Threads threads)
      : TunedKernel(threads),
        c_(convolution),
        depth_(c_.channels * c_.taps()),
        block_(BlockSize::of(depth_, c_.spots())),
        blocks_(divide_up(c_.spots(), block_.columns)),
        task_features_(c_.task_features(c_.images * blocks_, threads)) {}

  Bytes workspace() const override { return Bytes{sizeof(float) * block_.floats() * threads_.count()}; }

  void launch(const Arguments& arguments) const override {
    const std::int64_t parts = divide_up(c_.features, task_features_);
    threads_.share(c_.images * parts * blocks_, task_features_ * block_.columns * depth_ / 8,
                   [&](Share share) {
                     float* panels = floats(arguments.workspace) + share.member * block_.floats();
                     for (std::int64_t task = share.first; task < share.end; ++task) {
                       const std::int64_t feature = task / blocks_ % parts * task_features_;
                       carry_out(c_.find(arguments, task / blocks_ / parts, feature),
                                 std::min(task_features_, c_.features - feature),
                                 task % blocks_ * block_.columns, panels);
                     }
                   });
  }

 private:
  /// Where a block starts in the matrix of windows.
  struct Corner {
    std::int64_t depth;
    std::int64_t spot;
  };

  void carry_out(PlainConvolution::Memory memory, std::int64_t features, std::int64_t spot,
                 float* panels) const {
    if (memory.finish.addend != nullptr) memory.finish.addend += spot;
    for (std::int64_t first = 0; first < depth_; first += block_.depth) {
      const bool is_last = first + block_.depth >= depth_;
      const Corner corner{first, spot};
      const Corner next = is_last ? Corner{0, spot + block_.columns} : Corner{first + block_.depth, spot};
      const BlockSize size = size_at(corner);
      Lookahead ahead;
      if (is_pointwise()) {
        pack_panels(vectors_, pixels_at(memory.image, corner), size, panels);
        if (next.spot < c_.spots()) ahead = lookahead_of(pixels_at(memory.image, next), size_at(next));
      } else {
        pack_windows(memory.image, corner, panels);
      }
      vectors_.multiply({.rows = features,
                         .columns = size.columns,
                         .depth = size.depth,
                         .left = memory.weights + first,
                         .left_stride = depth_,
                         .panels = panels,
                         .start = first > 0 ? memory.result + spot : nullptr,
                         .start_stride = c_.spots(),
                         .output = memory.result + spot,
                         .output_stride = c_.spots(),
                         .finish = is_last ? memory.finish : Finish{}},
                        ahead);
    }
  }

  BlockSize size_at(Corner corner) const {
    return {std::min(block_.depth, depth_ - corner.depth),
            std::min(block_.columns, c_.spots() - corner.spot)};
  }

  /// Whether the image is the matrix of its windows already.
  bool is_pointwise() const {
    const auto keeps = [](const PlainConvolution::Axis& axis) {
      return axis.taps == 1 && axis.step == 1 && axis.padding == 0 && axis.result == axis.image;
    };
    return keeps(c_.y) && keeps(c_.x) &&
           (c_.y.image == 1 || c_.y.image_stride == c_.x.image * c_.x.image_stride);
  }

  Matrix pixels_at(float* image, Corner corner) const {
    const Matrix whole{reinterpret_cast<std::byte*>(image), ElementType::float32, c_.channel_stride,
                       c_.x.image_stride};
    return whole.from(corner.depth, corner.spot);
  }

  /// A tap at a time, since it lies in the padding at the same spots in every channel.
  void pack_windows(float* image, Corner corner, float* panels) const {
    const BlockSize size = size_at(corner);
    alignas(64) float row[block_columns_max];
    Run runs[block_columns_max];
    for (std::int64_t first = 0; first < std::min(c_.taps(), size.depth); ++first) {
      const std::int64_t count =
          find_runs((corner.depth + first) % c_.taps(), corner.spot, size.columns, runs);
      std::fill_n(row, size.columns, 0.0F);
      const float* channel = image + (corner.depth + first) / c_.taps() * c_.channel_stride;
      for (std::int64_t k = first; k < size.depth; k += c_.taps(), channel += c_.channel_stride) {
        vectors_.copy_runs(channel, c_.x.step * c_.x.image_stride, {runs, runs + count}, row);
        vectors_.deal(row, size.columns, panels + k * vectors_.tile_columns,
                      size.depth * vectors_.tile_columns);
      }
    }
  }

  /// Where in a channel a tap lies for `count` spots from `first` on. Returns the number of runs.
  std::int64_t find_runs(std::int64_t tap, std::int64_t first, std::int64_t count, Run* runs) const {
    const std::int64_t down = tap / c_.x.taps * c_.y.dilation - c_.y.padding;
    const std::int64_t across = tap % c_.x.taps * c_.x.dilation - c_.x.padding;
    const auto spots_before = [&](std::int64_t pixel) {
      return std::min(divide_up(std::max<std::int64_t>(pixel - across, 0), c_.x.step), c_.x.result);
    };
    const std::int64_t left = spots_before(0);
    const std::int64_t right = spots_before(c_.x.image);
    std::int64_t found = 0;
    for (std::int64_t y = first / c_.x.result; y * c_.x.result < first + count; ++y) {
      const std::int64_t start = y * c_.x.result - first;
      const std::int64_t from = std::max(left, -start);
      const std::int64_t end = std::min(right, count - start);
      const std::int64_t line = y * c_.y.step + down;
      if (from >= end || line < 0 || line >= c_.y.image) continue;
      runs[found++] = {line * c_.y.image_stride + (from * c_.x.step + across) * c_.x.image_stride,
                       start + from, end - from};
    }
    return found;
  }

  PlainConvolution c_;
  std::int64_t depth_;
  BlockSize block_;
  std::int64_t blocks_;  ///< Of an image's spots.
  std::int64_t task_features_;
};

std::optional<PlainConvolution> as_plain(const Call& call) {
  const auto& [pass, window, groups, activation] = std::get<Convolution>(call.primitive);
  const auto holds_floats = [](const Operand& input) { return input.element == ElementType::float32; };
  const auto lies_densely = [](const Operand& input) { return is_dense(input.shape, input.strides); };
  const Operand& image = call.inputs[0];
  if (pass != Convolution::Pass::forward || groups != 1 || window.size.size() > 2 ||
      call.output.element != ElementType::float32 || !std::ranges::all_of(call.inputs, holds_floats) ||
      element_count(image.shape) == 0 || activation.value_or(UnaryFunction::relu) != UnaryFunction::relu ||
      !std::all_of(call.inputs.begin() + 1, call.inputs.end(), lies_densely)) {
    return std::nullopt;
  }
  const auto axis = [&](std::size_t i) -> PlainConvolution::Axis {
    return {image.shape[i + 2], image.strides[i + 2], call.output.shape[i + 2], window.size[i],
            window.strides[i],  window.dilations[i],  window.padding_before[i]};
  };
  return PlainConvolution{.images = image.shape[0],
                          .image_stride = image.strides[0],
                          .channels = image.shape[1],
                          .channel_stride = image.strides[1],
                          .features = call.output.shape[1],
                          .y = window.size.size() == 2 ? axis(0) : PlainConvolution::Axis{},
                          .x = axis(window.size.size() - 1),
                          .rectifies = activation.has_value()};
}

}  // namespace

PlainConvolution::Memory PlainConvolution::find(const Arguments& arguments, std::int64_t image,
                                                std::int64_t feature) const {
  const auto input = [&](std::size_t i, std::int64_t offset) {
    return i < arguments.inputs.size() ? floats(arguments.inputs[i]) + offset : nullptr;
  };
  const std::int64_t plane = (image * features + feature) * spots();
  return {input(0, image * image_stride),
          input(1, feature * channels * taps()),
          {input(2, feature), input(convolution_addend, plane), rectifies},
          floats(arguments.output) + plane};
}

std::int64_t PlainConvolution::task_features(std::int64_t others, Threads threads) const {
  const std::int64_t count = threads.count();
  const std::int64_t parts = others < 8 * count ? count / std::gcd(others, count) : 1;
  return std::max(round_up(divide_up(features, parts), tile_rows), 4 * tile_rows);
}

std::unique_ptr<TunedKernel> tune_plain_convolution(const Call& call, Threads threads) {
  const std::optional<PlainConvolution> convolution = as_plain(call);
  if (!convolution) return nullptr;
  std::unique_ptr<TunedKernel> kernel = tune_winograd(*convolution, threads);
  return kernel ? std::move(kernel) : std::make_unique<WindowProductKernel>(*convolution, threads);
}

}  // namespace troupe::kernels::host
