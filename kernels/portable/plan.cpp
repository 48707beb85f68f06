#include "kernels/portable/plan.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "base/errors.h"
#include "kernels/attention.h"
#include "kernels/contracts.h"
#include "kernels/epilogue.h"
#include "kernels/plain_attention.h"

namespace troupe::kernels::portable {
namespace {

/// The element type that holds a partial result without rounding it.
ElementType unrounded(ElementType element) {
  return element == ElementType::float16 || element == ElementType::bfloat16 ? ElementType::float32 : element;
}

bool computes_in_octets(ElementType element, Width width) {
  return width == Width::wide && unrounded(element) == ElementType::float32;
}

/// How a Reduce is shared out. Where results are too few to fill a GPU, each is folded in chunks first.
struct Folding {
  Layout kept{{}, {{}}};
  Layout folded{{}, {{}}};
  std::int64_t results = 0;
  std::int64_t length = 0;
  bool by_teams = false;
  bool is_wide = false;
  bool squares;
  std::int64_t chunk_length = 0;
  std::int64_t chunks = 1;

  Folding(const Operand& x, const Reduce& reduce, Width width) : squares(reduce.squares) {
    for (std::size_t axis = 0; axis < x.shape.size(); ++axis) {
      Layout& side = std::ranges::count(reduce.axes, static_cast<std::int64_t>(axis)) > 0 ? folded : kept;
      side.shape.push_back(x.shape[axis]);
      side.strides[0].push_back(x.strides[axis]);
    }
    kept = collapse(kept);
    folded = collapse(folded);
    results = element_count(kept.shape);
    chunk_length = length = element_count(folded.shape);
    const bool lie_side_by_side = kept.shape.back() >= 16 && std::abs(kept.strides[0].back()) == 1;
    by_teams = length >= 32 && !lie_side_by_side;
    is_wide = computes_in_octets(x.element, width) && reduce.reduction == Reduction::sum &&
              lie_side_by_side && kept.strides[0].back() == 1 && kept.shape.back() % octet_size == 0;

    // A thread waits for each of its loads in turn, so the columns of a matrix are cut short.
    const std::int64_t wanted = (is_wide    ? 1 << 21
                                 : by_teams ? 1024
                                            : 65536) /
                                std::max<std::int64_t>(results, 1);
    const std::int64_t affordable = length / (is_wide ? 16 : by_teams ? 4096 : 64);
    if (results == 0 || std::min(wanted, affordable) < 2) return;
    chunk_length = divide_up(length, std::min(wanted, affordable));
    chunks = divide_up(length, chunk_length);
  }

  /// The folding of the chunks' results, in one go.
  Folding rest(ElementType partial, Reduction reduction) const {
    Folding next(Operand::dense({partial, {chunks, results}}), {reduction, {0}}, Width::narrow);
    next.chunks = 1;
    next.chunk_length = next.length;
    next.is_wide = is_wide;
    if (is_wide) next.by_teams = chunks >= 32;
    return next;
  }
};

template <int Count>
Offsets<Count> offsets_of(const Strides& strides) {
  Offsets<Count> offsets{};
  std::copy_n(strides.begin(), Count, offsets.of);
  return offsets;
}

Volume volume_of(const Operand& operand) {
  Volume volume{{1, 1, 1, 1, 1}, {}};
  const std::size_t rank = operand.shape.size();
  ensure(rank >= 3 && rank <= 5, "a window slides over 1 to 3 spatial axes");
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const std::size_t place = axis < 2 ? axis : axis + 5 - rank;
    volume.sizes[place] = operand.shape[axis];
    volume.strides[place] = operand.strides[axis];
  }
  return volume;
}

Slide slide_of(const Window& window, const Operand& image, const Operand& result) {
  Slide slide{{1, 1, 1, 1, 1}, {1, 1, 1, 1, 1}, {1, 1, 1, 1, 1}, {}, volume_of(image), volume_of(result)};
  const std::size_t first = 5 - window.size.size();
  std::ranges::copy(window.size, slide.size + first);
  std::ranges::copy(window.strides, slide.strides + first);
  std::ranges::copy(window.dilations, slide.dilations + first);
  std::ranges::copy(window.padding_before, slide.padding + first);
  return slide;
}

/// Whether a Scatter sums many updates by one list of indices, as the gradient of an embedding does.
bool is_worth_sorting(const Call& call) {
  constexpr std::int64_t length_min = 512;
  const auto* scatter = std::get_if<Scatter>(&call.primitive);
  if (scatter == nullptr || scatter->reduction != Reduction::sum) return false;
  const Operand& indices = call.inputs[1];
  const Walk<1> lists{with_axis(indices.shape, scatter->axis, 1), {indices.strides}};
  return indices.shape[scatter->axis] >= length_min && lists.rank() == 1 && lists.stride(0) == 0;
}

class Planner {
 public:
  Planner(const Call& call, std::int64_t breadth, Width width)
      : call_(call),
        inputs_(call.inputs),
        output_(Operand::dense(call.output)),
        count_(element_count(output_.shape)),
        element_(inputs_.empty() ? output_.element : inputs_[0].element),
        breadth_(breadth),
        width_(width) {}

  std::vector<Step> plan() && {
    const std::optional<Chain::Link> link = as_link(call_, 0);
    if (link && chains_in_octets()) {
      (*this)(Chain{{*link}});
    } else {
      std::visit(*this, call_.primitive);
    }
    std::erase_if(steps_, [](const Step& step) { return step.count == 0; });
    return std::move(steps_);
  }

  void operator()(const Unary& unary) {
    const UnaryFunction function = unary.function;
    ensure(is_floating(element_) || function <= UnaryFunction::relu, "that function takes floating point");
    add(UnaryWork{function, element_, {output_.shape, elementwise_strides()}}, count_);
  }

  void operator()(const Binary& binary) {
    const BinaryFunction function = binary.function;
    ensure(!is_floating(element_) || function < BinaryFunction::bit_and || is_comparison(function),
           "that function takes integers");
    add(BinaryWork{function, element_, {output_.shape, elementwise_strides()}}, count_);
  }

  void operator()(const Select& /*select*/) {
    add(SelectWork{output_.element, {output_.shape, elementwise_strides()}}, count_);
  }

  void operator()(const Cast& /*cast*/) {
    if (element_ == output_.element) return copy_whole();
    add(CastWork{element_, output_.element, {output_.shape, elementwise_strides()}}, count_);
  }

  void operator()(const Bitcast& /*bitcast*/) { copy_whole(); }

  void operator()(const Iota& /*iota*/) { add(IotaWork{element_}, count_); }

  void operator()(const Random& random) { add(RandomWork{random, inputs_[0].strides.at(0)}, count_); }

  void operator()(const Pad& pad) {
    copy(1, output_.shape, Strides(output_.shape.size(), 0), output_.strides, {});
    Shape shape = inputs_[0].shape;
    Strides strides = output_.strides;
    Offsets<2> first{};
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const auto lands = [&](std::int64_t i) {
        const std::int64_t place = pad.before[axis] + i * pad.step[axis];
        return place >= 0 && place < output_.shape[axis];
      };
      std::int64_t skipped = 0;
      while (shape[axis] > 0 && !lands(shape[axis] - 1)) --shape[axis];
      while (skipped < shape[axis] && !lands(skipped)) ++skipped;
      shape[axis] -= skipped;
      first.of[0] += skipped * inputs_[0].strides[axis];
      first.of[1] += (pad.before[axis] + skipped * pad.step[axis]) * strides[axis];
      strides[axis] *= pad.step[axis];
    }
    copy(0, shape, inputs_[0].strides, strides, first);
  }

  void operator()(const Concat& concat) {
    Offsets<2> first{};
    for (std::size_t part = 0; part < inputs_.size(); ++part) {
      copy(static_cast<Slot>(part), inputs_[part].shape, inputs_[part].strides, output_.strides, first);
      first.of[1] += inputs_[part].shape[concat.axis] * output_.strides[concat.axis];
    }
  }

  void operator()(const Gather& gather) {
    const Operand& data = inputs_[0];
    const Walk<2> walk{output_.shape, {with_axis(data.strides, gather.axis, 0), inputs_[1].strides}};
    const std::int64_t size = data.shape[gather.axis];
    const std::int64_t stride = data.strides[gather.axis];
    const bool is_wide = moves_in_octets() && takes_whole_rows(walk);
    add_items(GatherWork{element_, gather.wraps, walk, size, stride}, count_, is_wide);
  }

  void operator()(const Scatter& scatter) {
    copy_whole();
    const std::int64_t axis = scatter.axis;
    const Shape starts = with_axis(inputs_[1].shape, axis, 1);
    const std::int64_t lines = element_count(starts);
    const std::int64_t length = inputs_[1].shape[axis];
    if (lines == 0 || length == 0) return;
    const std::int64_t size = output_.shape[axis];
    const auto useful = std::max<std::int64_t>(std::min({breadth_ / lines, length / 4, size}), 1);
    const auto owners = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(useful));
    const Walk<3> walk{starts, {output_.strides, inputs_[1].strides, inputs_[2].strides}};
    const Offsets<3> strides{{output_.strides[axis], inputs_[1].strides[axis], inputs_[2].strides[axis]}};
    const bool is_wide = computes_in_octets(element_, width_) && scatter.reduction == Reduction::sum &&
                         takes_whole_rows(walk) && walk.stride(2) == 1;
    const ScatterWork work{scatter.reduction, element_, walk, strides, lines, length, size, owners};
    if (!is_wide || !is_worth_sorting(call_)) {
      add_items(work, lines * owners, is_wide);
      return;
    }
    merge_sort({ElementType::int64, {{1}, {{0}, {0}}}, {{strides[1], 1}}, length}, length, false,
               {1, workspace_slot, spare_slot}, size);
    add_items(SortedScatterWork{work}, lines * length, true).inputs[SortedScatterWork::order_input] =
        workspace_slot;
  }

  void operator()(const Reduce& reduce) {
    const Folding first(inputs_[0], reduce, width_);
    if (first.chunks == 1) {
      fold(reduce.reduction, first, element_, element_);
      return;
    }
    const ElementType partial = unrounded(element_);
    fold(reduce.reduction, first, element_, partial).output = workspace_slot;
    fold(reduce.reduction, first.rest(partial, reduce.reduction), partial, element_).inputs[0] =
        workspace_slot;
  }

  void operator()(const ArgReduce& choice) {
    const Lines lines = lines_along(choice.axis);
    add(ArgReduceWork{choice, lines}, count_, lines.length);
  }

  void operator()(const Scan& scan) {
    const Lines lines = lines_along(scan.axis);
    add(ScanWork{scan.reduction, lines}, count_of(lines));
  }

  void operator()(const Sort& sort) {
    if (count_ > 0)
      merge_sort(lines_along(sort.axis), count_, sort.descending, {0, output_slot, workspace_slot});
  }

  void operator()(const Suppress& suppress) {
    const Operand& boxes = inputs_[0];
    add(SuppressWork{static_cast<float>(suppress.threshold), offsets_of<3>(boxes.strides),
                     inputs_[1].strides[0], boxes.shape[1], output_.shape[1]},
        count_ == 0 ? 0 : output_.shape[0], output_.shape[1]);
  }

  void operator()(const GroupedMatMul& grouped) {
    ensure(is_floating(element_), "a grouped product takes floating point");
    const GroupedRows rows{element_, inputs_[0].shape[0], inputs_[1].strides[0],
                           offsets_of<2>(inputs_[0].strides)};
    if (count_ == 0) return;
    if (rows.count > 0)
      merge_sort({ElementType::int64, {{1}, {{0}, {0}}}, {{rows.group_stride, 1}}, rows.count}, rows.count,
                 false, {1, workspace_slot, spare_slot});
    Step& step =
        grouped.pass == GroupedMatMul::Pass::forward ? multiply_groups(grouped, rows) : sum_groups(rows);
    step.inputs[GroupedRows::order_input] = workspace_slot;
  }

  void operator()(const QuantizedMatMul& product) {
    const PackedWeights weights{product, inputs_};
    if (product.gives_weights) {
      add(QuantizedWeightsWork{weights}, weights.columns * weights.words);
      return;
    }
    const std::int64_t rows = output_.shape[0];
    const bool has_addend = inputs_.size() > 4;
    // Four warps at most, since a larger team would spend longer adding up its sums than making them.
    add(QuantizedProductWork{weights, rows, offsets_of<2>(inputs_[0].strides), has_addend,
                             offsets_of<2>(has_addend ? inputs_[4].strides : output_.strides)},
        rows * divide_up<std::int64_t>(weights.columns, QuantizedProductWork::tile),
        std::min<std::int64_t>(4 * weights.words, 1024));
  }

  void operator()(const IntegerMatMul& product) {
    const std::int64_t last = std::ssize(output_.shape) - 1;
    const Operand& first = inputs_[0];
    const Strides along_rows = with_axis(first.strides, last, 0);
    const auto last_two = [&](const Shape& values) { return Offsets<2>{{values[last - 1], values[last]}}; };
    if (product.step == IntegerMatMul::Step::signed_lines) {
      const Walk<1> matrices{with_axis(with_axis(first.shape, last, 1), last - 1, 1), {first.strides}};
      add(SignedLinesWork{element_, matrices, last_two(first.strides), last_two(first.shape),
                          last_two(output_.shape)},
          count_ / 4);
    } else if (product.step == IntegerMatMul::Step::correction) {
      const Walk<5> walk{output_.shape,
                         {first.strides, along_rows, with_axis(first.strides, last - 1, 0),
                          inputs_[1].strides, inputs_[2].strides}};
      add(CorrectionWork{{inputs_[1].element, inputs_[2].element},
                         walk,
                         {{output_.shape[last] * first.strides[last],
                           output_.shape[last - 1] * first.strides[last - 1]}},
                         static_cast<std::uint32_t>(product.depth)},
          count_);
    } else {
      const Strides& right = inputs_[1].strides;
      const Walk<4> walk{output_.shape,
                         {along_rows, with_axis(right, last - 1, 0), inputs_[2].strides, inputs_[3].strides}};
      add(IntegerProductWork{{element_, inputs_[1].element},
                             walk,
                             {{first.strides[last], right[last - 1]}},
                             first.shape[last]},
          count_);
    }
  }

  void operator()(const StorePages& /*store*/) {
    add(StorePagesWork{element_,
                       PageLayout::of(call_),
                       {offsets_of<3>(inputs_[0].strides), offsets_of<3>(inputs_[1].strides)}},
        element_count(inputs_[0].shape) + element_count(inputs_[1].shape));
  }

  void operator()(const PagedAttention& attention) {
    const AttentionParts parts{call_};
    add(AttentionPartWork{attention, element_, PageLayout::of(call_), parts, output_.shape[1],
                          offsets_of<3>(inputs_[0].strides), inputs_[4].strides[0]},
        parts.queries * parts.count, AttentionParts::segment)
        .output = workspace_slot;
    add(AttentionMergeWork{element_, parts}, count_).inputs[0] = workspace_slot;
  }

  void operator()(const SampleToken& /*sample*/) {
    const std::int64_t length = inputs_[0].shape[1];
    add(SampleWork{element_, length, offsets_of<2>(inputs_[0].strides), offsets_of<2>(inputs_[2].strides)},
        output_.shape[0], length);
  }

  void operator()(const MatMul& /*product*/) {
    const Strides& left = inputs_[0].strides;
    const Strides& right = inputs_[1].strides;
    const std::int64_t last = std::ssize(output_.shape) - 1;
    const bool has_addend = inputs_.size() > 2;
    const Walk<3> walk{output_.shape,
                       {with_axis(left, last, 0), with_axis(right, last - 1, 0),
                        has_addend ? inputs_[2].strides : output_.strides}};
    add(MatMulWork{element_,
                   output_.element,
                   has_addend,
                   walk,
                   {{left[last], right[last - 1]}},
                   inputs_[0].shape[last]},
        count_);
  }

  void operator()(const Convolution& convolution) {
    ensure(is_floating(element_), "a convolution takes floating point");
    if (convolution.pass == Convolution::Pass::weight_gradient) {
      const std::int64_t length = element_count(with_axis(inputs_[1].shape, 1, 1));
      const Slide slide = slide_of(convolution.window, inputs_[0], inputs_[1]);
      add(WeightGradientWork{element_, output_.shape[0] / convolution.groups, length, slide,
                             volume_of(output_)},
          count_, length);
      return;
    }
    const bool is_forward = convolution.pass == Convolution::Pass::forward;
    const Slide slide = is_forward ? slide_of(convolution.window, inputs_[0], output_)
                                   : slide_of(convolution.window, output_, inputs_[0]);
    add(ConvolutionWork{element_, is_forward, inputs_.size() > 2, vector_stride(2),
                        inputs_[1].shape[0] / convolution.groups, slide, volume_of(inputs_[1])},
        count_);
  }

  void operator()(const Pool& pool) {
    add(PoolWork{pool.kind, element_, slide_of(pool.window, inputs_[0], output_)}, count_);
  }

  void operator()(const Softmax& softmax) { add_rows(SoftmaxRule{softmax}); }

  void operator()(const Normalize& normalize) { add_rows(NormalizeRule{normalize}); }

  void operator()(const Dequantize& dequantize) { add(DequantizeWork{dequantize, inputs_, output_}, count_); }

  void operator()(const SoftmaxGradient& gradient) { add_rows(SoftmaxGradientRule{gradient}); }

  void operator()(const NormalizeGradient& gradient) { add_rows(NormalizeGradientRule{gradient}); }

  void operator()(const LogLikelihood& likelihood) {
    add_rows(LogLikelihoodRule{likelihood.wraps, /*gives_gradient=*/inputs_.size() > 2,
                               /*has_likelihoods=*/inputs_.size() > 3});
  }

  void operator()(const LogLikelihoodGradient& gradient) { (*this)(gradient.likelihood); }

  void operator()(const Attention& /*attention*/) {
    broken("attention is planned as the calls of its plain form");
  }
  void operator()(const AttentionGradient& gradient) { (*this)(gradient.attention); }

  void operator()(const AttentionWeights& weights) {
    const Shape& shape = inputs_[0].shape;
    add_rows(AttentionWeightsRule{weights.attention.scale, shape[2],
                                  weights.attention.diagonal.value_or(shape[3]), weights.attention.soft_cap,
                                  weights.result});
  }

  void operator()(const AttentionDropout& part) {
    add(DropoutWork{part.dropout,
                    element_,
                    {output_.shape, {inputs_[0].strides, part.strides}},
                    part.first,
                    inputs_[1].strides.at(0)},
        count_);
  }

  void operator()(const Chain& chain) {
    ChainWork work{.link_count = static_cast<int>(chain.links.size()), .inputs = inputs_over(elementwise())};
    std::ranges::copy(chain.links, work.links);
    add_items(work, count_, chains_in_octets());
  }

  void operator()(const Update& update) {
    ensure(is_floating(element_), "an optimizer takes floating point");
    add_runs(UpdateWork{update, element_, inputs_.size() > 2, count_},
             divide_up(count_, UpdateWork::row_length), std::min(count_, UpdateWork::row_length),
             computes_in_octets(element_, width_));
  }

 private:
  Step& add(const AnyWork& work, std::int64_t count, std::int64_t row_length = 0) {
    steps_.push_back({.work = work, .element = element_, .count = count, .row_length = row_length});
    return steps_.back();
  }

  /// `count` is in elements.
  Step& add_items(const AnyWork& work, std::int64_t count, bool is_wide, std::int64_t row_length = 0) {
    Step& step = add(work, is_wide ? count / octet_size : count, row_length);
    step.is_wide = is_wide;
    return step;
  }

  /// A team that goes by octets is a quarter of the size, so that one warp takes a row of most models.
  void add_runs(const AnyWork& work, std::int64_t count, std::int64_t length, bool is_wide) {
    add(work, count, is_wide ? length / 4 : length).is_wide = is_wide;
  }

  /// Inputs that lack the outer axes or the last one are broadcast along them.
  template <class Rule>
  void add_rows(const Rule& rule) {
    ensure(is_floating(element_), "that primitive takes floating point");
    Layout layout{inputs_[0].shape, {}};
    for (const Operand& input : inputs_) {
      Strides& strides = layout.strides.emplace_back(layout.shape.size() - input.shape.size(), 0);
      strides.insert(strides.end(), input.strides.begin(), input.strides.end());
      if (input.shape.back() == 1) strides.back() = 0;
    }
    const std::int64_t length = std::exchange(layout.shape.back(), 1);
    const bool is_wide =
        computes_in_octets(element_, width_) && length >= octet_size && has_plain_rows(layout);
    add_runs(RowWork<Rule>{{inputs_over(layout), output_.element, length}, rule},
             count_ == 0 ? 0 : element_count(layout.shape), length, is_wide);
  }

  Inputs inputs_over(Layout layout) const {
    Inputs inputs{.count = static_cast<int>(inputs_.size())};
    for (std::size_t input = 0; input < inputs_.size(); ++input) {
      inputs.strides.of[input] = layout.strides[input].back();
      inputs.elements[input] = inputs_[input].element;
    }
    layout.strides.resize(Inputs::count_max, Strides(layout.shape.size()));
    inputs.walk = {layout.shape, layout.strides};
    return inputs;
  }

  void copy(Slot input, const Shape& shape, const Strides& from, const Strides& to, Offsets<2> first) {
    const Walk<2> walk{shape, {from, to}};
    const std::int64_t length = walk.size();
    const bool is_wide =
        moves_in_octets() && length >= octet_size && is_plain(walk.stride(0)) && walk.stride(1) == 1;
    const std::int64_t count = element_count(shape);
    Step& step = add(CopyWork{output_.element, walk, first},
                     is_wide ? count / length * Run<octet_size>::count_in(length) : count);
    step.inputs[0] = input;
    step.is_wide = is_wide;
  }

  void copy_whole() {
    copy(0, output_.shape, inputs_[0].strides, output_.strides, {});
    steps_.back().is_idle_in_place = is_dense(output_.shape, inputs_[0].strides);
  }

  struct SortSlots {
    Slot values;
    Slot positions;
    Slot spare;  ///< As large as the positions. The passes write to the two in turn.
  };

  void merge_sort(const Lines& lines, std::int64_t count, bool descending, SortSlots slots,
                  std::int64_t wrap = 0) {
    const int passes = std::max(static_cast<int>(std::bit_width<std::uint64_t>(lines.length - 1)), 1);
    for (int pass = 0; pass < passes; ++pass) {
      const std::int64_t run = std::int64_t{1} << pass;
      Step& step = add(
          MergeWork{lines.element, descending, lines.walk, lines.strides, lines.length, run, wrap}, count);
      const bool ends_in_place = (passes - pass) % 2 == 1;
      step.element = lines.element;
      step.inputs[0] = slots.values;
      step.inputs[1] = ends_in_place ? slots.spare : slots.positions;
      step.output = ends_in_place ? slots.positions : slots.spare;
      step.spare_offset = count * sizeof(std::int64_t);
    }
  }

  Step& multiply_groups(const GroupedMatMul& grouped, const GroupedRows& rows) {
    GroupedMatrices matrices{.count = inputs_[2].shape[0],
                             .depth = inputs_[0].shape[1],
                             .columns = output_.shape[1],
                             .is_quantized = grouped.quantization.has_value(),
                             .is_signed = inputs_[2].element == ElementType::int8,
                             .quantization = grouped.quantization.value_or(Dequantize{})};
    for (std::size_t input = 2; input < inputs_.size(); ++input) {
      Offsets<3>& strides = matrices.strides[input - 2] = offsets_of<3>(inputs_[input].strides);
      if (matrices.is_quantized) std::swap(strides.of[1], strides.of[2]);
    }
    using ByTeams = GroupedProductWork<Form::rows>;
    const std::int64_t count = divide_up<std::int64_t>(rows.count, ByTeams::tile) * matrices.columns;
    if (matrices.strides[0][1] != 1) return add(GroupedProductWork<Form::items>{rows, matrices}, count);
    // A warp takes a column, since a larger team would spend longer adding up its sums than making them.
    return add(ByTeams{rows, matrices}, count, std::min<std::int64_t>(matrices.depth, 256));
  }

  Step& sum_groups(const GroupedRows& rows) {
    const bool has_addend = inputs_.size() > 3;
    return add(GroupedGradientWork{rows,
                                   output_.shape[1],
                                   output_.shape[2],
                                   offsets_of<2>(inputs_[2].strides),
                                   has_addend,
                                   {output_.shape, {has_addend ? inputs_[3].strides : output_.strides}}},
               count_);
  }

  Step& fold(Reduction reduction, const Folding& folding, ElementType from, ElementType to) {
    const ReduceWork work{reduction,
                          from,
                          to,
                          {folding.kept.shape, folding.kept.strides},
                          {folding.folded.shape, folding.folded.strides},
                          folding.results,
                          folding.length,
                          folding.chunk_length,
                          folding.squares};
    return add_items(folding.by_teams ? AnyWork{work} : AnyWork{Alone<ReduceWork>{work}},
                     folding.results * folding.chunks, folding.is_wide, folding.chunk_length);
  }

  std::vector<Strides> elementwise_strides() const {
    std::vector<Strides> strides;
    for (const Operand& input : inputs_) {
      ensure(input.shape == output_.shape, "elementwise operands have the output's shape");
      strides.push_back(input.strides);
    }
    return strides;
  }

  Layout elementwise() const { return collapse({output_.shape, elementwise_strides()}); }

  static bool is_plain(std::int64_t stride) { return stride == 0 || stride == 1; }

  static bool has_plain_rows(const Layout& layout) {
    return std::ranges::all_of(layout.strides,
                               [](const Strides& strides) { return is_plain(strides.back()); });
  }

  /// Whether each index, in the second tensor of the walk, stands for whole octets of the first.
  template <int Count>
  static bool takes_whole_rows(const Walk<Count>& walk) {
    return walk.stride(0) == 1 && walk.stride(1) == 0 && walk.size() % octet_size == 0;
  }

  bool chains_in_octets() const {
    if (!computes_in_octets(output_.element, width_)) return false;
    const Layout layout = elementwise();
    return layout.shape.back() % octet_size == 0 && has_plain_rows(layout);
  }

  bool moves_in_octets() const {
    return width_ == Width::wide && (byte_width(output_.element) == 2 || byte_width(output_.element) == 4);
  }

  Lines lines_along(std::int64_t axis) const {
    const Operand& x = inputs_[0];
    return {element_,
            {with_axis(x.shape, axis, 1), {x.strides, output_.strides}},
            {{x.strides[axis], output_.strides[axis]}},
            x.shape[axis]};
  }

  std::int64_t count_of(const Lines& lines) const { return count_ == 0 ? 0 : count_ / lines.length; }

  std::int64_t vector_stride(std::size_t input) const {
    return input < inputs_.size() ? inputs_[input].strides.at(0) : 0;
  }

  const Call& call_;
  const std::vector<Operand>& inputs_;
  Operand output_;
  std::int64_t count_;
  ElementType element_;
  std::int64_t breadth_;
  Width width_;
  std::vector<Step> steps_;
};

}  // namespace

Buffers Step::bind(const Arguments& arguments) const {
  const auto find = [&](Slot slot) -> std::byte* {
    if (slot == output_slot) return arguments.output;
    if (slot == workspace_slot) return arguments.workspace;
    if (slot == spare_slot) return arguments.workspace + spare_offset;
    return slot < std::ssize(arguments.inputs) ? arguments.inputs[slot] : nullptr;
  };
  Buffers buffers{{}, find(output), arguments.fault, arguments.tag};
  std::ranges::transform(inputs, buffers.inputs, find);
  return buffers;
}

std::vector<Step> plan(const Call& call, std::int64_t breadth, Width width) {
  std::vector<Step> steps = Planner(call, breadth, width).plan();
  for (const Call& finish : epilogue_of(call)) {
    for (Step& step : plan(finish, breadth, width)) {
      step.inputs[0] = output_slot;
      step.inputs[1] = convolution_addend;
      steps.push_back(step);
    }
  }
  return steps;
}

Bytes workspace_bytes(const Call& call) {
  if (attention_of(call) != nullptr) return plain_attention_workspace(call, workspace_bytes);
  if (std::holds_alternative<Sort>(call.primitive)) return call.output.bytes();
  if (is_any_of<PagedAttention>(call)) return AttentionParts{call}.workspace();
  if (is_any_of<GroupedMatMul>(call))
    return TensorType{ElementType::int64, {2, call.inputs[0].shape[0]}}.bytes();
  if (is_worth_sorting(call))
    return TensorType{ElementType::int64, {2, call.inputs[1].shape[std::get<Scatter>(call.primitive).axis]}}
        .bytes();
  const auto* reduce = std::get_if<Reduce>(&call.primitive);
  if (reduce == nullptr) return {};
  const auto chunks = [&](Width width) { return Folding(call.inputs[0], *reduce, width).chunks; };
  const std::int64_t most = std::max(chunks(Width::narrow), chunks(Width::wide));
  if (most == 1) return {};
  return TensorType{unrounded(call.output.element), call.output.shape}.bytes() * most;
}

}  // namespace troupe::kernels::portable
