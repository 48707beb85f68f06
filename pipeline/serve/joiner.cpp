#include "pipeline/serve/joiner.h"

#include <bit>

#include "base/copy_bytes.h"
#include "base/errors.h"
#include "base/lists.h"

namespace troupe::pipeline {
namespace {

/// Inputs without rows must be equal, so they are compared.
constexpr Bytes whole_input_max = 1_KiB;

constexpr std::size_t unavailable_max = 4096;

std::string kind_of(const io::StoredTensors& inputs, const Batch& batch) {
  std::string kind;
  for (const auto& [name, tensor] : inputs) {
    const bool has_rows = batch.has(name);
    kind += name + to_string(Shape(tensor.type.shape.begin() + (has_rows ? 1 : 0), tensor.type.shape.end()));
    if (has_rows) continue;
    const Tensor whole = io::load(tensor);
    kind.append(reinterpret_cast<const char*>(whole.bytes().data()), whole.bytes().size());
  }
  return kind;
}

/// The parts one after another, and then the last row again until there are `rows`.
io::StoredTensor stacked(const std::vector<io::StoredTensor>& parts, std::int64_t rows) {
  TensorType type = parts.front().type;
  type.shape[0] = rows;
  const Tensor all{type};
  std::int64_t filled = 0;
  for (const io::StoredTensor& part : parts) {
    const std::int64_t first = std::exchange(filled, filled + part.type.shape[0]);
    if (!all.bytes().empty()) part.read(0, all.rows(first, filled - first).bytes());
  }
  for (; filled < rows; ++filled) copy_bytes(all.rows(filled - 1, 1).bytes(), all.rows(filled, 1).bytes());
  return io::stored(all);
}

/// Gives a request its rows of the outputs.
void deliver_rows(const Request& request, const BatchSplit& joined, const Tensors& outputs,
                  std::int64_t first, std::int64_t rows) try {
  io::TensorTypes types;
  for (const auto& [name, type, axis] : joined.outputs) {
    Shape& shape = (types[name] = type).shape;
    if (axis) shape[*axis] = shape[*axis] / joined.batch.rows * rows;
  }
  const OutputSinks sinks = request.open_outputs(types);
  for (const auto& [name, type, axis] : joined.outputs) {
    const std::span<const std::byte> bytes = outputs.at(name).bytes();
    if (bytes.empty()) continue;
    if (!axis) {
      sinks.at(name)(0, bytes);
      continue;
    }
    const std::int64_t outer = element_count(std::span{type.shape}.first(*axis));
    const std::size_t row_bytes = bytes.size() / outer / joined.batch.rows;
    for (std::int64_t index = 0; index < outer; ++index)
      sinks.at(name)(index * rows * row_bytes,
                     bytes.subspan((index * joined.batch.rows + first) * row_bytes, rows * row_bytes));
  }
  request.done(nullptr);
} catch (...) {
  request.done(std::current_exception());
}

}  // namespace

bool Joiner::takes(const Request& request, const Executable& executable) {
  const auto suits = [&](const auto& input) {
    return executable.batch_split.batch.has(input.first) || input.second.type.bytes() <= whole_input_max;
  };
  return executable.joined_rows_max > 0 && request.tag.empty() && request.gpu_inputs.empty() &&
         request.gpu_outputs.empty() && std::ranges::all_of(request.inputs, suits);
}

void Joiner::submit(Request request, const Executable& executable) {
  std::unique_lock lock{mutex_};
  under_way_max_ =
      static_cast<int>(executable.programs.front()->tasks_of_stage.size()) + executable.replica_count();
  if (waiting_.empty() && under_way_ < under_way_max_) {
    ++under_way_;
    lock.unlock();
    return send_alone(std::move(request));
  }
  Waiting& added = waiting_.emplace_back(
      Waiting{std::move(request), executable.batch_split.batch, executable.joined_rows_max});
  try {
    added.kind = kind_of(added.request.inputs, added.batch);
  } catch (const Error&) {
    added.joined_rows_max = 0;  // It fails in the same way when it goes alone.
  }
}

void Joiner::dispatch() {
  for (Company company = take_company(); !company.empty(); company = take_company()) {
    if (company.size() > 1 && send_joined(company)) continue;
    put_back(std::span{company}.subspan(1));
    send_alone(std::move(company.front().request));
  }
}

/// The one that has waited longest, and those like it. It is empty unless there is room, which it takes.
Joiner::Company Joiner::take_company() {
  const std::lock_guard lock{mutex_};
  Company company;
  if (waiting_.empty() || under_way_ >= under_way_max_) return company;
  ++under_way_;
  const auto room_of = [](const Waiting& one) {
    return one.request.cancellation.stop_requested() ? 0 : one.joined_rows_max;
  };
  std::int64_t rows = 0;
  for (Waiting& next : std::exchange(waiting_, {})) {
    const bool joins =
        company.empty() || (next.kind == company.front().kind &&
                            rows + next.batch.rows <= std::min(room_of(next), room_of(company.front())));
    if (joins) rows += next.batch.rows;
    joins ? company.push_back(std::move(next)) : waiting_.push_back(std::move(next));
  }
  return company;
}

/// Returns false, and leaves the company, if it cannot go now.
bool Joiner::send_joined(Company& company) try {
  std::uint64_t filled = 0;
  for (const Waiting& one : company) filled += one.batch.rows;
  const auto rows = static_cast<std::int64_t>(std::bit_ceil(filled));  // So that a few programs serve.
  const std::string key = std::to_string(rows) + ' ' + company.front().kind;
  if (const std::lock_guard lock{mutex_}; unavailable_.contains(key)) return false;

  Request joined{.inputs = company.front().request.inputs};
  for (const std::string& name : company.front().batch.inputs)
    joined.inputs[name] =
        stacked(transformed(company, [&](const Waiting& one) { return one.request.inputs.at(name); }), rows);
  for (const Waiting& one : company) {
    if (const auto own = one.request.deadline)
      joined.deadline = std::min(joined.deadline.value_or(*own), *own);
  }
  struct Outcome {
    Company company;
    BatchSplit batch_split;
    Tensors outputs;
  };
  const auto outcome = std::make_shared<Outcome>();
  joined.open_outputs = [outcome](const io::TensorTypes& types) {
    return open_into(outcome->outputs, types);
  };
  joined.done = [this, outcome](const std::exception_ptr& error) {
    dispatcher_.post([this, outcome, has_failed = error != nullptr] {
      Company members = std::move(outcome->company);
      // Only the request that is at fault may fail, so each tries again alone.
      for (Waiting& one : members) one.joined_rows_max = 0;
      if (has_failed) put_back(members);
      finished();
      if (has_failed) return;
      for (std::int64_t first = 0; const Waiting& one : members)
        deliver_rows(one.request, outcome->batch_split, outcome->outputs,
                     std::exchange(first, first + one.batch.rows), one.batch.rows);
    });
  };
  const bool is_sent = server_.submit_joined(joined.inputs, [&](const BatchSplit& batch_split) {
    // A shared input passes for rows if it happens to have as many.
    if (batch_split.batch.inputs != company.front().batch.inputs) refuse("the joined rows are unclear");
    outcome->batch_split = batch_split;
    return joined;
  });
  // This is the dispatcher's thread, so nothing has come back yet.
  if (is_sent) outcome->company = std::move(company);
  if (!is_sent) compile_later(key, std::move(joined.inputs));
  return is_sent;
} catch (const Error&) {
  for (Waiting& one : company) one.joined_rows_max = 0;
  return false;
}

void Joiner::compile_later(std::string key, io::StoredTensors inputs) {
  // Those without rows are the caller's, which last no longer than its request.
  for (auto& [name, tensor] : inputs) tensor = io::stored(io::load(tensor));
  const std::lock_guard lock{mutex_};
  if (unavailable_.size() == unavailable_max) unavailable_.clear();
  unavailable_.insert(key);
  compiler_.post([this, key = std::move(key), inputs = std::move(inputs)] {
    if (!server_.compile_joined(inputs)) return;
    const std::lock_guard compiled{mutex_};
    unavailable_.erase(key);
  });
}

void Joiner::send_alone(Request request) {
  const auto done = request.done = [this, done = std::move(request.done)](const std::exception_ptr& error) {
    finished();
    done(error);
  };
  try {
    server_.submit(std::move(request));
  } catch (...) {
    done(std::current_exception());
  }
}

void Joiner::put_back(std::span<Waiting> requests) {
  const std::lock_guard lock{mutex_};
  waiting_.insert(waiting_.begin(), std::make_move_iterator(requests.begin()),
                  std::make_move_iterator(requests.end()));
}

void Joiner::finished() {
  const std::lock_guard lock{mutex_};
  --under_way_;
  if (!waiting_.empty()) dispatcher_.post([this] { dispatch(); });
}

}  // namespace troupe::pipeline
