#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "kernels/kernel.h"
#include "kernels/portable/chain.h"
#include "kernels/portable/dequantize.h"
#include "kernels/portable/elementwise.h"
#include "kernels/portable/folds.h"
#include "kernels/portable/grouped.h"
#include "kernels/portable/indexing.h"
#include "kernels/portable/integers.h"
#include "kernels/portable/pages.h"
#include "kernels/portable/quantized.h"
#include "kernels/portable/random.h"
#include "kernels/portable/row_rules.h"
#include "kernels/portable/sampling.h"
#include "kernels/portable/suppression.h"
#include "kernels/portable/update.h"
#include "kernels/portable/width.h"
#include "kernels/portable/windows.h"

namespace troupe::kernels::portable {

using AnyWork =
    std::variant<UnaryWork, BinaryWork, SelectWork, CastWork, IotaWork, RandomWork, CopyWork, GatherWork,
                 ScatterWork, MergeWork, ReduceWork, Alone<ReduceWork>, ArgReduceWork, ScanWork,
                 RowWork<SoftmaxRule>, RowWork<NormalizeRule>, RowWork<SoftmaxGradientRule>,
                 RowWork<NormalizeGradientRule>, RowWork<LogLikelihoodRule>, RowWork<AttentionWeightsRule>,
                 ChainWork, MatMulWork, ConvolutionWork, WeightGradientWork, PoolWork, DequantizeWork,
                 UpdateWork, SuppressWork, DropoutWork, GroupedProductWork<Form::items>,
                 GroupedProductWork<Form::rows>, GroupedGradientWork, QuantizedProductWork,
                 QuantizedWeightsWork, StorePagesWork, AttentionPartWork, AttentionMergeWork, SampleWork,
                 IntegerProductWork, SignedLinesWork, CorrectionWork, SortedScatterWork>;

/// Names one of a launch's Arguments: an input by its number, or one of these.
using Slot = int;
inline constexpr Slot output_slot = -1;
inline constexpr Slot workspace_slot = -2;
inline constexpr Slot spare_slot = -3;  ///< The workspace from Step::spare_offset on.

/// One launch.
struct Step {
  AnyWork work;
  ElementType element = ElementType::float32;  ///< Decides the type to compute in.
  std::int64_t count = 0;                      ///< Items or rows; never 0.
  std::int64_t row_length = 0;
  Slot inputs[Buffers::inputs_max] = {0, 1, 2, 3, 4, 5};
  Slot output = output_slot;
  std::size_t spare_offset = 0;
  bool is_wide = false;           ///< It goes by octets.
  bool is_idle_in_place = false;  ///< A dense copy has nothing to do if its two sides are one memory.

  Buffers bind(const Arguments& arguments) const;
};

/// The launches that carry out a call, in order. `breadth` is how many threads the device runs at once; it
/// changes neither the result nor the workspace.
std::vector<Step> plan(const Call& call, std::int64_t breadth, Width width = Width::narrow);

/// Enough for either width.
Bytes workspace_bytes(const Call& call);

}  // namespace troupe::kernels::portable
