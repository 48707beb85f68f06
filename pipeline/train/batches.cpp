#include "pipeline/train/batches.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/shapes.h"
#include "base/text.h"

namespace troupe::pipeline {
namespace {

/// SplitMix64's output function.
std::uint64_t scramble(std::uint64_t bits) {
  bits += 0x9e3779b97f4a7c15U;
  bits = (bits ^ bits >> 30U) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ bits >> 27U) * 0x94d049bb133111ebU;
  return bits ^ bits >> 31U;
}

std::int64_t common_rows(const io::StoredTensors& data) {
  if (data.empty()) refuse("there is no data with rows to make batches of");
  const io::StoredTensor& first = data.begin()->second;
  for (const auto& [name, tensor] : data) {
    if (tensor.type.shape.empty())
      refuse("{} is a scalar, which has no rows to make batches of", tensor.origin);
    if (tensor.type.shape[0] != first.type.shape[0]) {
      refuse("{} has {}, but {} has {}; all need the same number", first.origin,
             counted(first.type.shape[0], "row"), tensor.origin, tensor.type.shape[0]);
    }
  }
  if (first.type.shape[0] == 0) refuse("{} has no rows", first.origin);
  return first.type.shape[0];
}

/// Rows that follow each other in the data, and so take one read.
struct RowRun {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

constexpr Bytes part_size = 256_KiB;

/// One reader could not feed several GPUs.
int readers_for(Bytes batch) {
  constexpr Bytes worth_a_thread = 2_MiB;
  return static_cast<int>(std::clamp<std::size_t>(batch.count() / worth_a_thread.count(), 1, 8));
}

}  // namespace

// The swap-or-not shuffle of Hoang, Morris and Rogaway. Each round pairs up the rows and swaps each pair or
// not, so one row can be followed through it with no table of all rows.
std::int64_t shuffled_row(std::int64_t index, std::int64_t rows, std::uint64_t seed, std::int64_t epoch) {
  constexpr int rounds = 64;
  const auto count = static_cast<std::uint64_t>(rows);
  auto row = static_cast<std::uint64_t>(index);
  std::uint64_t key = scramble(seed) + static_cast<std::uint64_t>(epoch);
  for (int round = 0; round < rounds; ++round) {
    key = scramble(key);
    const std::uint64_t pivot = key % count;
    const std::uint64_t partner = pivot >= row ? pivot - row : pivot + count - row;
    if (scramble(~key ^ std::max(row, partner)) % 2 == 1) row = partner;
  }
  return static_cast<std::int64_t>(row);
}

Batches::Batches(io::StoredTensors data, BatchOrder order)
    : data_(std::move(data)), order_(order), rows_(common_rows(data_)) {
  if (order.batch_size < 1) refuse("the batch size must be at least 1, not {}", order.batch_size);
}

io::TensorTypes Batches::types() const {
  io::TensorTypes types;
  for (const auto& [name, tensor] : data_)
    types.emplace(name, tensor.type).first->second.shape[0] = order_.batch_size;
  return types;
}

Tensors Batches::read(std::int64_t position, int threads, const Inspector& inspect) const {
  ensure(position >= 0, "a position is not negative");
  Tensors batch;
  Bytes size;
  for (const auto& [name, type] : types()) {
    batch.emplace(name, pool_.make(type));
    size += type.bytes();
  }
  const auto rows_in_part =
      divide_up(order_.batch_size, static_cast<std::int64_t>(size.count() / part_size.count() + 1));
  std::atomic<std::int64_t> taken = 0;
  const auto read_parts = [&] {
    for (std::int64_t first = 0; (first = taken.fetch_add(rows_in_part)) < order_.batch_size;)
      read_rows(position, batch, first, std::min(rows_in_part, order_.batch_size - first), inspect);
  };
  std::vector<std::future<void>> helpers(std::min(threads, readers_for(size)) - 1);
  for (std::future<void>& helper : helpers) helper = std::async(std::launch::async, read_parts);
  read_parts();
  for (std::future<void>& helper : helpers) helper.get();
  return batch;
}

void Batches::read_rows(std::int64_t position, const Tensors& batch, std::int64_t first, std::int64_t count,
                        const Inspector& inspect) const {
  std::vector<RowRun> runs;
  for (std::int64_t index = first; index < first + count; ++index) {
    const std::int64_t row = row_at(position + index);
    if (runs.empty() || runs.back().first + runs.back().count != row) runs.push_back({.first = row});
    ++runs.back().count;
  }
  for (const auto& [name, tensor] : data_) {
    const std::size_t row_bytes = tensor.type.bytes().count() / rows_;
    const Tensor part = batch.at(name).rows(first, count);
    for (std::span<std::byte> rest = part.bytes(); const RowRun& run : runs) {
      tensor.read(run.first * row_bytes, rest.first(run.count * row_bytes));
      rest = rest.subspan(run.count * row_bytes);
    }
    if (inspect) inspect(part);
  }
}

std::int64_t Batches::row_at(std::int64_t position) const {
  const std::int64_t index = position % rows_;
  return order_.shuffle ? shuffled_row(index, rows_, order_.seed, position / rows_) : index;
}

}  // namespace troupe::pipeline
