#include "kernels/portable/dequantize.h"

#include "kernels/host/runs.h"
#include "kernels/host/tuned.h"

namespace troupe::kernels::host {
namespace {

/// It takes whole bytes, so it may write a few codes past `count`.
template <int Packing>
void spread_codes(const std::uint8_t* bytes, std::int64_t count, bool is_signed, float* codes) {
  const std::int64_t byte_count = divide_up<std::int64_t>(count, Packing);
#pragma omp simd
  for (std::int64_t byte = 0; byte < byte_count; ++byte) {
#pragma GCC unroll 4
    for (int place = 0; place < Packing; ++place) {
      codes[byte * Packing + place] =
          static_cast<float>(portable::code_in(bytes[byte], place, 8 / Packing, is_signed));
    }
  }
}

class DequantizeKernel final : public TunedKernel {
 public:
  DequantizeKernel(const Call& call, Threads threads)
      : TunedKernel(threads),
        work_(std::get<Dequantize>(call.primitive), call.inputs, Operand::dense(call.output)),
        rows_(element_count(call.output.shape) / work_.columns),
        scale_stride_(call.inputs[1].strides.back()),
        zero_stride_(call.inputs[2].strides.back()),
        shared_(scale_stride_ == 0 && zero_stride_ == 0                ? work_.columns
                : work_.kind.axis == std::ssize(call.output.shape) - 1 ? work_.kind.block
                                                                       : 1) {}

  void launch(const Arguments& arguments) const override {
    threads_.share(rows_, work_.columns, [&](Share share) {
      for (std::int64_t row = share.first; row < share.end; ++row) {
        for (std::int64_t column = 0; column < work_.columns; column += run_length)
          fill_run(arguments, row, column);
      }
    });
  }

 private:
  void fill_run(const Arguments& arguments, std::int64_t row, std::int64_t column) const {
    const std::int64_t first = row * work_.columns + column;
    const std::int64_t count = std::min(run_length, work_.columns - column);
    const portable::Offsets<3> offsets = work_.locate(first);

    alignas(64) float codes[run_length];
    const int packing = work_.kind.packing;
    const auto spread = packing == 1 ? spread_codes<1> : packing == 2 ? spread_codes<2> : spread_codes<4>;
    spread(reinterpret_cast<const std::uint8_t*>(arguments.inputs[0]) + offsets[0], count, work_.is_signed,
           codes);

    alignas(64) float scales[run_length];
    alignas(64) float zeros[run_length];
    const std::int64_t lead = column % shared_;
    const std::int64_t blocks = divide_up(lead + count, shared_);
    const ElementType element = work_.element;
    vectors_.widen(element, advance(arguments.inputs[1], element, offsets[1]), scale_stride_, blocks, scales);
    vectors_.widen(element, advance(arguments.inputs[2], element, offsets[2]), zero_stride_, blocks, zeros);

    const Writer writer{element, arguments.output};
    float* values = writer.place(first, codes);
    if (shared_ == 1) {
      vectors_.binary(BinaryFunction::subtract, codes, zeros, count, codes);
      vectors_.binary(BinaryFunction::multiply, codes, scales, count, values);
    } else {
      for (std::int64_t block = 0; block < blocks; ++block) {
        const std::int64_t start = std::max<std::int64_t>(block * shared_ - lead, 0);
        const std::int64_t end = std::min((block + 1) * shared_ - lead, count);
        const float zero = zeros[block];
        const float scale = scales[block];
#pragma omp simd
        for (std::int64_t i = start; i < end; ++i) values[i] = (codes[i] - zero) * scale;
      }
    }
    writer.write(vectors_, first, count, values);
  }

  portable::DequantizeWork work_;
  std::int64_t rows_;
  std::int64_t scale_stride_;
  std::int64_t zero_stride_;
  std::int64_t shared_;  ///< How many neighbours in a row have one scale and zero point.
};

}  // namespace

std::unique_ptr<TunedKernel> tune_dequantize(const Call& call, Threads threads) {
  if (call.inputs[0].strides.back() != 1) return nullptr;
  return std::make_unique<DequantizeKernel>(call, threads);
}

}  // namespace troupe::kernels::host
