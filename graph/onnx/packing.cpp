#include "graph/onnx/packing.h"

#include <cmath>

#include "base/copy_bytes.h"
#include "graph/inspect.h"
#include "graph/onnx/weight_products.h"
#include "graph/quantized.h"
#include "io/conversion.h"

namespace troupe::graph::importer {
namespace {

constexpr std::int64_t packed_block = kernels::QuantizedMatMul::group;

double middle_code_of(int packing) { return 1 << (8 / packing - 1); }

/// Rounds each block of a row to the nearest multiples of one scale, as llama.cpp's Q4_0 and Q8_0 do.
class Packer {
 public:
  Packer(const ModelParameter& matrix, const PackedForm& form)
      : name_(matrix.name),
        source_(io::converted({matrix.type, matrix.read}, ElementType::float32)),
        element_(matrix.type.element),
        form_(form),
        rows_(matrix.type.shape[form.is_transposed ? 1 : 0]),
        depth_(matrix.type.shape[form.is_transposed ? 0 : 1]) {}

  ModelParameter codes() const {
    return parameter(".codes", {ElementType::uint8, {rows_, divide_up<std::int64_t>(depth_, form_.packing)}},
                     &Packer::codes_of);
  }

  ModelParameter scales() const {
    return parameter(".scales", {element_, {rows_, divide_up(depth_, packed_block)}}, &Packer::scales_of);
  }

 private:
  static constexpr std::int64_t band_rows_max = 256;

  ModelParameter parameter(const char* suffix, const TensorType& type,
                           Tensor (Packer::*make)(const Tensor&) const) const {
    const auto read = [packer = *this, make, row_bytes = type.bytes().count() / rows_](
                          std::size_t offset, std::span<std::byte> part) {
      while (!part.empty()) {
        const auto first = static_cast<std::int64_t>(offset / row_bytes);
        const auto count =
            std::min<std::int64_t>(divide_up(offset % row_bytes + part.size(), row_bytes), band_rows_max);
        const Tensor band = (packer.*make)(packer.read_rows(first, count));
        const std::size_t size = std::min(band.bytes().size() - offset % row_bytes, part.size());
        copy_bytes(band.bytes().subspan(offset % row_bytes, size), part);
        offset += size;
        part = part.subspan(size);
      }
    };
    return {.name = name_ + suffix, .type = type, .read = read, .learnable = false, .is_packed = true};
  }

  Tensor read_rows(std::int64_t first, std::int64_t count) const {
    if (!form_.is_transposed) return io::load_rows(source_, first, count);
    Tensor band{{ElementType::float32, {count, depth_}}};
    const std::span<float> values = band.values<float>();
    std::vector<float> column(count);
    for (std::int64_t place = 0; place < depth_; ++place) {
      source_.read((place * rows_ + first) * sizeof(float), std::as_writable_bytes(std::span{column}));
      for (std::int64_t row = 0; row < count; ++row) values[row * depth_ + place] = column[row];
    }
    return band;
  }

  /// In 4 bits, the value of the largest size gets the lowest code, so that all sixteen are of use.
  Tensor scales_of(const Tensor& band) const {
    const std::int64_t blocks = divide_up(depth_, packed_block);
    const Tensor scales{{ElementType::float32, {band.shape()[0], blocks}}};
    for (std::int64_t index = 0; float& scale : scales.values<float>()) {
      const std::int64_t start = index % blocks * packed_block;
      float peak = 0;
      for (const float value : band.values<float>().subspan(index++ / blocks * depth_ + start,
                                                            std::min(packed_block, depth_ - start))) {
        if (!std::isfinite(value)) refuse("{} cannot be quantised, since it holds {}", quote(name_), value);
        if (std::abs(value) > std::abs(peak)) peak = value;
      }
      scale = form_.packing == 2 ? peak / -8 : std::abs(peak) / 127;
    }
    return cast_tensor(scales, element_);
  }

  Tensor codes_of(const Tensor& band) const {
    const Tensor rounded_scales = cast_tensor(scales_of(band), ElementType::float32);
    const std::int64_t width = divide_up<std::int64_t>(depth_, form_.packing);
    const auto middle = static_cast<float>(middle_code_of(form_.packing));
    Tensor codes{{ElementType::uint8, {band.shape()[0], width}}};
    const std::span<std::uint8_t> bytes = codes.values<std::uint8_t>();
    std::ranges::fill(bytes, 0);
    const float* scale = rounded_scales.values<float>().data();
    const float* value = band.values<float>().data();
    const int shift = form_.packing - 1;
    for (std::int64_t row = 0; row < band.shape()[0]; ++row) {
      for (std::int64_t start = 0; start < depth_; start += packed_block, ++scale) {
        for (std::int64_t place = start; place < std::min(start + packed_block, depth_); ++place, ++value) {
          const float code =
              std::clamp((*scale == 0 ? 0 : *value / *scale) + middle + 0.5F, 0.0F, 2 * middle - 1);
          bytes[row * width + (place >> shift)] |= static_cast<int>(code) << 4 * (place & shift);
        }
      }
    }
    return codes;
  }

  std::string name_;
  io::StoredTensor source_;
  ElementType element_;
  PackedForm form_;
  std::int64_t rows_;
  std::int64_t depth_;
};

void add_form(OnnxModel& model, ParameterIndex index, int packing, bool is_transposed) {
  if (model.packed_forms.contains(index) || model.parameters[index].type.element == ElementType::float64)
    return;
  const auto next = static_cast<ParameterIndex>(model.parameters.size());
  const Packer packer{model.parameters[index],
                      model.packed_forms[index] = {next, next + 1, packing, is_transposed}};
  model.parameters.insert(model.parameters.end(), {packer.codes(), packer.scales()});
}

}  // namespace

void add_packed_forms(OnnxModel& model, Quantization quantization) {
  if (quantization == Quantization::none) return;
  const std::vector<WeightProduct> products = find_weight_products(model);
  // Tokens lose most to rounding, so their table and the output projection keep 8 bits.
  const std::vector<ParameterIndex> tables = find_tables(model);
  const auto largest = std::ranges::max_element(
      tables, {}, [&](ParameterIndex index) { return model.parameters[index].type.bytes(); });
  if (largest != tables.end()) add_form(model, *largest, 1, false);
  for (const WeightProduct& product : products) {
    const int packing = quantization == Quantization::int4 && !product.is_output_projection ? 2 : 1;
    if (product.weight) add_form(model, *product.weight, packing, product.has_inputs_first);
  }
  if (model.packed_forms.empty())
    refuse("--quantize finds no floating-point matrix that a product or a lookup reads");
}

Value unpacked(const PackedForm& form, const TensorType& type, Value codes, Value scales) {
  const Value matrix =
      dequantize(unpack_codes(codes, form.packing, type.shape[form.is_transposed ? 0 : 1]), scales,
                 scalar_like(scales, middle_code_of(form.packing)), {1, packed_block, true});
  return form.is_transposed ? swap_axes(matrix, 0, 1) : matrix;
}

}  // namespace troupe::graph::importer
