#include <fmt/core.h>

#include <cstring>
#include <numeric>

#include "kernels/check/sampler.h"
#include "kernels/pages.h"
#include "kernels/sampling.h"

namespace troupe::kernels::check {
namespace {

class GenerationCaseMaker {
 public:
  GenerationCaseMaker(std::vector<Case>& cases, std::uint64_t seed) : cases_(cases), sampler_(seed) {}

  void add_all() {
    using enum ElementType;
    for (const ElementType element : {float32, float16, bfloat16}) {
      for (const int packing : {1, 2}) {
        add_quantized(element, {packing, 32}, 1, 96, 70);
        add_quantized(element, {packing, 64}, 5, 352, 128);
        add_quantized(element, {packing, 128}, 19, 128, 9);
      }
      add_pages(element, {2, 16, 32}, 3, {}, {{700, 1}});
      add_pages(element, {1, 7, 5}, 2, {0.3, 1.5, 0}, {{40, 1}, {0, 1}, {250, 21}});
      add_pages(element, {2, 32, 16}, 1, {0.2, 0, 37}, {{270, 30}, {3, 1}});
    }
    // A GPU takes this in two panels.
    add_quantized(float32, {2, 2048}, 17, 8224, 300);
    for (const std::int64_t length : {29, 5003}) add_sampling(length);
  }

 private:
  struct Chunk {
    std::int64_t position;
    std::int64_t count;
  };

  Case& add(std::string_view name, const Primitive& primitive, std::vector<Sample> inputs,
            const TensorType& output, double noise) {
    Call call{primitive, {}, output};
    for (const Sample& input : inputs) call.inputs.push_back(input.operand);
    return cases_.emplace_back(
        Case{fmt::format("{} to {}", name, to_string(output)), std::move(call), std::move(inputs), noise});
  }

  template <class T>
  static Sample listing(ElementType element, const Shape& shape, const std::vector<T>& values) {
    const std::span bytes = std::as_bytes(std::span{values});
    return {Operand::dense({element, shape}), {bytes.begin(), bytes.end()}};
  }

  /// Scales are powers of two, so that no type rounds a weight.
  void add_quantized(ElementType element, QuantizedMatMul product, std::int64_t rows, std::int64_t depth,
                     std::int64_t columns) {
    const ElementType code = sampler_.one_of({ElementType::uint8, ElementType::int8});
    const std::int64_t blocks = divide_up(depth, product.block);
    const auto bytes = [&](std::int64_t count) {
      return sampler_.draw(code, {columns, divide_up<std::int64_t>(count, product.packing)}, Spread::dense,
                           {-128, 127});
    };
    const auto any = [&](const Shape& shape, Range range = {}) {
      return sampler_.draw(element, shape, sampler_.any_spread(), range);
    };
    const double noise = (product.packing == 1 ? 40.0 : 3.0) * static_cast<double>(depth);
    std::vector inputs{any({rows, depth}), bytes(depth), any({columns, blocks}, {1, 2, true}), bytes(blocks)};
    add("QuantizedMatMul, packed zero points", product, inputs, {element, {rows, columns}}, noise);
    inputs.back() = any({columns, blocks}, {0, 8, true});
    inputs.push_back(any({rows, columns}, {-99, 99}));
    add("QuantizedMatMul, with an addend", product, inputs, {element, {rows, columns}}, noise);
  }

  /// Each chunk is of a sequence of its own, and a token that is only padding follows them.
  void add_pages(ElementType element, PageLayout layout, std::int64_t group, PagedAttention attention,
                 const std::vector<Chunk>& chunks) {
    constexpr std::int64_t table_length = 45;
    const std::int64_t page_count = std::ssize(chunks) * table_length;
    std::vector<std::int32_t> tables(page_count);
    std::iota(tables.begin(), tables.end(), 0);
    for (std::int64_t i = 1; i < page_count; ++i) std::swap(tables[i], tables[sampler_.between(0, i)]);
    std::vector<std::int64_t> positions, sequences, slots;
    for (std::int64_t sequence = 0; const auto [first, count] : chunks) {
      for (std::int64_t position = first; position < first + count; ++position) {
        positions.push_back(position);
        sequences.push_back(sequence);
        slots.push_back(tables[sequence * table_length + position / page_tokens] * page_tokens +
                        position % page_tokens);
      }
      ++sequence;
    }
    positions.push_back(0);
    sequences.push_back(-1);
    slots.push_back(-1);

    const std::int64_t tokens = std::ssize(positions);
    const auto heads = [&](std::int64_t count, std::int64_t size) {
      return sampler_.draw(element, {tokens, count, size}, sampler_.any_spread());
    };
    const auto list = [&](const std::vector<std::int64_t>& values) {
      return listing(ElementType::int64, {tokens}, values);
    };
    const TensorType type{element, layout.shape(page_count)};
    const Sample pages = sampler_.draw(element, type.shape, Spread::dense);
    add("StorePages", StorePages{},
        {heads(layout.key_heads, layout.key_size), heads(layout.key_heads, layout.value_size), list(slots)},
        type, 0)
        .weight = pages;
    add("PagedAttention", attention,
        {heads(layout.key_heads * group, layout.key_size), pages, list(positions), list(sequences),
         listing(ElementType::int32, {std::ssize(chunks), table_length}, tables)},
        {element, {tokens, layout.key_heads * group, layout.value_size}}, 2);
  }

  void add_sampling(std::int64_t length) {
    const std::vector<SamplingSettings> settings{{},
                                                 {.repetition_penalty = 3, .alternative_count = 20},
                                                 {.temperature = 1, .uniform = 0.37},
                                                 {.temperature = 0.6, .top_k = 7, .uniform = 0.8},
                                                 {.temperature = 0.3, .top_p = 0.8, .uniform = 0.95},
                                                 {1.5, 0.9, 20, 0.5, 0.55, 3}};
    const std::int64_t rows = std::ssize(settings);
    constexpr double float32_noise = 1e8;  // The output is float64, but the exponentials are not.
    for (const ElementType element : {ElementType::float32, ElementType::bfloat16}) {
      add("SampleToken", SampleToken{},
          {sampler_.draw(element, {rows, length}, Spread::dense, {-8, 8}),
           listing(ElementType::float64, {rows, fields_in<SamplingSettings>}, settings),
           sampler_.draw(ElementType::uint8, {rows, divide_up<std::int64_t>(length, 8)}, Spread::dense,
                         {0, 255})},
          {ElementType::float64, {rows, fields_in<SampledToken>}}, float32_noise);
    }
  }

  std::vector<Case>& cases_;
  Sampler sampler_;
};

}  // namespace

void add_generation_cases(std::vector<Case>& cases, std::uint64_t seed) {
  GenerationCaseMaker{cases, seed}.add_all();
}

}  // namespace troupe::kernels::check
