#include <algorithm>

#include "kernels/host/blocks.h"
#include "kernels/host/plain_convolution.h"

// Winograd's F(2x2, 3x3) gets a 2x2 patch of the result from 16 multiplications for each channel, in place of
// 36. Filters and 4x4 patches of the image are spread into 16 terms, each term is one matrix product over the
// channels, and the sums are gathered again. Its constants are 1 and 1/2, so unlike the larger forms it is
// about as accurate as the plain sum. The filters are spread as they are needed, which keeps one copy of the
// weights.
namespace troupe::kernels::host {
namespace {

constexpr std::int64_t term_count = 16;
constexpr std::int64_t group_features = 4 * tile_rows;  ///< Are spread together.
constexpr std::int64_t patches_max = 224;               ///< In a band. Each band spreads all filters again.

/// Leaves room for the transforms to overrun, and keeps the terms out of each other's sets in the cache.
constexpr std::int64_t spaced(std::int64_t floats) { return round_up(floats + lanes_max, 32) + 16; }

/// A task is some features of a band: consecutive rows of patches, which may run on into the next images.
class WinogradKernel final : public TunedKernel {
 public:
  WinogradKernel(const PlainConvolution& convolution, Threads threads)
      : TunedKernel(threads),
        c_(convolution),
        width_(divide_up<std::int64_t>(c_.x.result, 2)),
        height_(divide_up<std::int64_t>(c_.y.result, 2)),
        band_height_(even_part(c_.images * height_, std::max<std::int64_t>(patches_max / width_, 1), 1)),
        bands_(divide_up(c_.images * height_, band_height_)),
        task_features_(c_.task_features(bands_, threads)),
        line_(2 * round_up(width_, lanes_max) + 16),
        row_(spaced(band_height_ * width_)),
        panels_(spaced(c_.channels * round_up(band_height_ * width_, tile_columns_max))),
        filters_(spaced(group_features * c_.channels)),
        sums_(spaced(group_features * row_)) {}

  Bytes workspace() const override { return Bytes{sizeof(float) * scratch_floats() * threads_.count()}; }

  void launch(const Arguments& arguments) const override {
    const std::int64_t parts = divide_up(c_.features, task_features_);
    threads_.share(bands_ * parts, task_features_ * panels_, [&](Share share) {
      float* panels = floats(arguments.workspace) + share.member * scratch_floats();
      float* filters = panels + term_count * panels_;
      float* sums = filters + term_count * filters_;
      const Scratch scratch{panels, filters, sums, sums + term_count * sums_};
      // The transforms read beyond what they need, and a stray subnormal number there would slow them.
      std::fill_n(sums, term_count * sums_, 0.0F);
      for (std::int64_t task = share.first; task < share.end; ++task) {
        const std::int64_t first = task / parts * band_height_;
        const Band band{first, std::min(first + band_height_, c_.images * height_)};
        if (task == share.first || task % parts == 0) spread_image(arguments, band, scratch);
        const std::int64_t end = std::min((task % parts + 1) * task_features_, c_.features);
        for (std::int64_t feature = task % parts * task_features_; feature < end; feature += group_features) {
          const std::int64_t count = std::min(group_features, end - feature);
          multiply_terms(c_.find(arguments, 0, feature).weights, count, end - feature - count, band, scratch);
          for (std::int64_t i = 0; i < count; ++i)
            gather_feature(arguments, feature + i, band, sums + i * row_, scratch.plane);
        }
      }
    });
  }

 private:
  /// Rows of patches, counted through all images.
  struct Band {
    std::int64_t first;
    std::int64_t end;
  };

  struct Scratch {
    float* panels;   ///< [term][panel][channel][patch]
    float* filters;  ///< [term][feature][channel]
    float* sums;     ///< [term][feature][patch], or one channel's [term][patch] on its way to the panels.
    float* plane;    ///< A band's pixels of one channel, with their padding, or its results of one feature.
  };

  std::int64_t plane_floats() const { return (2 * std::min(band_height_, height_) + 2) * line_; }
  std::int64_t scratch_floats() const { return term_count * (panels_ + filters_ + sums_) + plane_floats(); }
  std::int64_t patches(Band band) const { return (band.end - band.first) * width_; }

  /// Calls `visit(image, first row in it, rows, first patch in the band)` for each image in a band.
  template <class Visit>
  void for_images(Band band, Visit visit) const {
    for (std::int64_t row = band.first, rows = 0; row < band.end; row += rows) {
      rows = std::min(height_ - row % height_, band.end - row);
      visit(row / height_, row % height_, rows, (row - band.first) * width_);
    }
  }

  void spread_image(const Arguments& arguments, Band band, const Scratch& scratch) const {
    const std::int64_t width = vectors_.tile_columns;
    std::fill_n(scratch.plane, plane_floats(), 0.0F);
    for (std::int64_t channel = 0; channel < c_.channels; ++channel) {
      for_images(band, [&](std::int64_t image, std::int64_t first, std::int64_t rows, std::int64_t patch) {
        pad(c_.find(arguments, image, 0).image + channel * c_.channel_stride, 2 * first, 2 * rows + 2,
            scratch.plane);
        for (std::int64_t row = 0; row < rows; ++row) {
          vectors_.spread_patches(scratch.plane + 2 * row * line_, line_, width_,
                                  scratch.sums + patch + row * width_, row_);
        }
      });
      for (std::int64_t term = 0; term < term_count; ++term) {
        vectors_.deal(scratch.sums + term * row_, patches(band),
                      scratch.panels + term * panels_ + channel * width, c_.channels * width);
      }
    }
  }

  /// Copies lines of the padded channel. The padding at their ends is zero already.
  void pad(const float* channel, std::int64_t first, std::int64_t count, float* plane) const {
    const std::int64_t length = std::min(c_.x.image, 2 * width_ + 2 - c_.x.padding);
    for (std::int64_t y = first - c_.y.padding; count > 0; --count, ++y, plane += line_) {
      if (y < 0 || y >= c_.y.image) {
        std::fill_n(plane + c_.x.padding, length, 0.0F);
      } else {
        const Run run{y * c_.y.image_stride, c_.x.padding, length};
        vectors_.copy_runs(channel, c_.x.image_stride, {&run, 1}, plane);
      }
    }
  }

  void multiply_terms(const float* weights, std::int64_t features, std::int64_t features_left, Band band,
                      const Scratch& scratch) const {
    vectors_.spread_filters(weights, features * c_.channels, scratch.filters, filters_);
    const float* next = weights + features * c_.channels * c_.taps();
    const std::int64_t share = std::min(group_features, features_left) * c_.channels * c_.taps() / term_count;
    for (std::int64_t term = 0; term < term_count; ++term) {
      Lookahead ahead = Lookahead::of_rows(next + term * share, 0, 1, share);
      vectors_.multiply({.rows = features,
                         .columns = patches(band),
                         .depth = c_.channels,
                         .left = scratch.filters + term * filters_,
                         .left_stride = c_.channels,
                         .panels = scratch.panels + term * panels_,
                         .output = scratch.sums + term * sums_,
                         .output_stride = row_},
                        ahead);
    }
  }

  void gather_feature(const Arguments& arguments, std::int64_t feature, Band band, const float* sums,
                      float* plane) const {
    for_images(band, [&](std::int64_t image, std::int64_t first, std::int64_t rows, std::int64_t patch) {
      const PlainConvolution::Memory memory = c_.find(arguments, image, feature);
      const auto [bias, addend, rectifies] = memory.finish;
      for (std::int64_t row = 0; row < rows; ++row) {
        vectors_.gather_patches(sums + patch + row * width_, sums_, width_, bias != nullptr ? *bias : 0,
                                plane + 2 * row * c_.x.result, c_.x.result);
      }
      const std::int64_t spot = 2 * first * c_.x.result;
      const std::int64_t count = std::min(2 * rows * c_.x.result, c_.spots() - spot);
      if (addend != nullptr) vectors_.binary(BinaryFunction::add, plane, addend + spot, count, plane);
      if (rectifies) return vectors_.unary(UnaryFunction::relu, plane, count, memory.result + spot);
      std::copy_n(plane, count, memory.result + spot);
    });
  }

  PlainConvolution c_;
  std::int64_t width_;  ///< Of an image, in patches, as is its height.
  std::int64_t height_;
  std::int64_t band_height_;
  std::int64_t bands_;
  std::int64_t task_features_;

  // Distances in the scratch memory: between lines of pixels, rows of patches, and the terms of each kind.
  std::int64_t line_;
  std::int64_t row_;
  std::int64_t panels_;
  std::int64_t filters_;
  std::int64_t sums_;
};

}  // namespace

std::unique_ptr<TunedKernel> tune_winograd(const PlainConvolution& convolution, Threads threads) {
  const auto suits = [](const PlainConvolution::Axis& axis) {
    return axis.taps == 3 && axis.step == 1 && axis.dilation == 1 && axis.padding >= 0 && axis.padding <= 2 &&
           axis.result >= 5;
  };
  const bool pays = std::min(convolution.channels, convolution.features) >= 32;
  if (!suits(convolution.y) || !suits(convolution.x) || !pays || convolution.channels % lanes_max != 0)
    return nullptr;
  return std::make_unique<WinogradKernel>(convolution, threads);
}

}  // namespace troupe::kernels::host
