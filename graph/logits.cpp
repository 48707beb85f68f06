#include "graph/logits.h"

#include "graph/inspect.h"
#include "graph/rewrite.h"

namespace troupe::graph {
namespace {

/// Each chunk reads the whole matrix, which fewer rows would not make up for.
constexpr std::int64_t chunk_rows_min = 256;
constexpr std::int64_t chunk_count_max = 8;

/// Fewer logits are no burden.
constexpr std::int64_t chunked_logits_min = 1 << 21;

/// A cast to the same type is the edge of a pinned stage.
bool passes_logits_on(Value x) {
  return x.node().as<Reshape>() || (x.node().as<kernels::Cast>() && x.input(0).element() != x.element());
}

bool repeats_one_row(Value addend) {
  const Strides strides = layout_of(addend).operand.strides;
  return viewed_by(addend).count() == addend.size(-1) && strides.back() == 1 && strides.end()[-2] == 0;
}

}  // namespace

std::optional<LogitChunks> LogitChunks::of(Value likelihoods,
                                           const std::function<bool(Value)>& is_read_once) {
  if (!likelihoods.node().as<kernels::LogLikelihood>()) return std::nullopt;
  Value x = likelihoods.input(0);
  const std::int64_t classes = x.size(-1);
  if (x.count() < chunked_logits_min || x.count() != likelihoods.count() * classes) return std::nullopt;
  while (is_read_once(x) && passes_logits_on(x)) x = x.input(0);
  if (!is_read_once(x) || !x.node().as<kernels::MatMul>() || x.size(-1) != classes ||
      x.size(-2) != likelihoods.count() || (x.node().inputs.size() > 2 && !repeats_one_row(x.input(2))))
    return std::nullopt;
  const LogitChunks chunks{likelihoods, x};
  return chunks.count() > 1 ? std::optional{chunks} : std::nullopt;
}

std::optional<Value> LogitChunks::bias() const {
  return product_.node().inputs.size() > 2 ? std::optional{viewed_by(product_.input(2))} : std::nullopt;
}

std::int64_t LogitChunks::chunk_rows() const {
  return divide_up(positions(), std::min(divide_up(positions(), chunk_rows_min), chunk_count_max));
}

std::int64_t LogitChunks::count() const { return divide_up(positions(), chunk_rows()); }

Value LogitChunks::rows_of(Value x, std::int64_t chunk) const {
  const std::int64_t first = chunk * chunk_rows();
  return slice(reshape(x, {positions(), -1}), 0, first, std::min(chunk_rows(), positions() - first));
}

LogitChunks::Chunk LogitChunks::make(std::int64_t chunk, const std::function<Value(Value)>& renew) const {
  const std::int64_t classes = product_.size(-1);
  const std::optional<Value> row = bias() ? std::optional{reshape(renew(*bias()), {classes})} : std::nullopt;
  const Value product =
      matmul(rows_of(renew(product_.input(0)), chunk), reshape(renew(product_.input(1)), {-1, classes}), row);
  const Value labels = rows_of(renew(likelihoods_.input(1)), chunk);
  return {product, product.builder().add(likelihoods_.node().operation,
                                         {cast(product, likelihoods_.input(0).element()), labels},
                                         {likelihoods_.element(), labels.shape()})};
}

Graph chunk_logits(Graph graph) {
  return Rewriter::apply(std::move(graph), [](Rewriter& rewriter, Value old) -> std::optional<Value> {
    const auto chunks = LogitChunks::of(old, [&](Value x) { return rewriter.readers(x) == 1; });
    if (!chunks) return std::nullopt;
    std::vector<Value> parts;
    parts.reserve(chunks->count());
    for (std::int64_t chunk = 0; chunk < chunks->count(); ++chunk)
      parts.push_back(chunks->make(chunk, [&](Value x) { return rewriter.renewed(x); }).likelihoods);
    rewriter.record_fusion(chunks->product().node().origin);
    return reshape(concat(parts, 0), old.shape());
  });
}

}  // namespace troupe::graph
