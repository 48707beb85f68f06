#include "pipeline/observe/trace_file.h"

#include "pipeline/compile/flow/instrumentation.h"
#include "pipeline/observe/chart.h"
#include "pipeline/observe/usage.h"
#include "pipeline/plan/json_file.h"

namespace troupe::pipeline {
namespace {

using Time = std::chrono::steady_clock::time_point;

std::string onnx_name_of(ElementType element) {
  if (element == ElementType::float32) return "float";
  if (element == ElementType::float64) return "double";
  return element == ElementType::boolean ? "bool" : to_string(element);
}

/// `signature` is null for what is no node of a file.
nlohmann::ordered_json node_fields(const graph::ModelNode& node, graph::Origin origin,
                                   const graph::Signature* signature) {
  using Json = nlohmann::ordered_json;
  Json fields{
      {"op_name", node.operator_type}, {"provider", "troupe"}, {"node_index", std::to_string(origin)}};
  if (signature == nullptr) return fields;
  const auto size_of = [](std::span<const graph::Signature::Port> ports, bool stored) {
    Bytes size;
    for (const graph::Signature::Port& port : ports)
      size += port.is_stored == stored ? port.type.bytes() : Bytes{};
    return std::to_string(size.count());
  };
  const auto types_of = [](std::span<const graph::Signature::Port> ports) {
    Json types = Json::array();
    for (const graph::Signature::Port& port : ports)
      types.emplace_back()[onnx_name_of(port.type.element)] = port.type.shape;
    return types;
  };
  fields["activation_size"] = size_of(signature->inputs, false);
  fields["parameter_size"] = size_of(signature->inputs, true);
  fields["output_size"] = size_of(signature->outputs, false);
  fields["input_type_shape"] = types_of(signature->inputs);
  fields["output_type_shape"] = types_of(signature->outputs);
  return fields;
}

class TraceWriter {
 public:
  TraceWriter(const graph::Model& model, const Recording& recording) : model_(model), recording_(recording) {
    for (const Span& span : recording.spans()) zero_ = std::min(zero_, span.interval.start);
  }

  std::string write() && {
    std::vector<std::pair<const Plan*, std::vector<const Span*>>> by_plan;
    for (const Span& span : recording_.spans()) {
      if (by_plan.empty() || by_plan.back().first != span.plan.get())
        by_plan.emplace_back(span.plan.get(), std::vector<const Span*>{});
      by_plan.back().second.push_back(&span);
    }
    for (const auto& [plan, spans] : by_plan) {
      name_rows(*plan);
      for (const Span* span : spans) add_span(*span);
      add_arrows(spans);
      add_memory(spans);
    }
    add_jobs();
    return fmt::format("{{\"otherData\":{{\"dropped_spans\":{}}},\"traceEvents\":[\n{}\n]}}\n",
                       recording_.dropped_count(), events_);
  }

 private:
  enum Track : std::uint8_t { compute = 1, transfers };

  template <class... Arguments>
  void add(fmt::format_string<Arguments...> fields, Arguments&&... arguments) {
    events_ += events_.empty() ? "{" : ",\n{";
    events_ += fmt::format(fields, std::forward<Arguments>(arguments)...);
    events_ += '}';
  }

  static double microseconds(Time::duration duration) {
    return std::chrono::duration<double, std::micro>{duration}.count();
  }

  /// The fields that say where and when.
  std::string at(const Span& span, Time time) const {
    const int row = rows_[span.plan->rank_of(span.stage())];
    return fmt::format(R"("pid":{},"tid":{},"ts":{:.3f})", row,
                       2 * row + (span.kind == Command::Kind::run ? compute : transfers),
                       microseconds(time - zero_));
  }

  /// A device keeps its row from plan to plan.
  void name_rows(const Plan& plan) {
    rows_.clear();
    for (const std::string& name : device_names(plan)) {
      const auto [entry, is_new] = rows_by_name_.try_emplace(name, rows_by_name_.size() + 2);
      const int row = rows_.emplace_back(entry->second);
      if (!is_new) continue;
      add(R"("ph":"M","name":"process_name","pid":{},"args":{{"name":"{}"}})", row, name);
      add(R"("ph":"M","name":"process_sort_index","pid":{0},"args":{{"sort_index":{0}}})", row);
      add(R"("ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":"compute"}})", row,
          2 * row + compute);
      add(R"("ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":"transfers"}})", row,
          2 * row + transfers);
    }
  }

  void add_span(const Span& span) {
    const bool runs = span.kind == Command::Kind::run;
    add(R"("cat":"{}","ph":"X","name":"{}",{},"dur":{:.3f},"args":{{"job":{},"stage":{},"micro_batch":{}{}}})",
        runs ? "Action" : "Transfer", span.label().name, at(span, span.interval.start),
        microseconds(span.interval.end - span.interval.start), json_file::dump(span.trace_context->title()),
        span.stage(), span.micro_batch,
        runs ? "" : fmt::format(R"(,"bytes":{})", span.transfer().size().count()));
    for (std::size_t index = 0; index < span.nodes.size(); ++index) {
      const bool is_last = index + 1 == span.nodes.size();
      add_node(span, span.nodes[index].origin,
               {span.nodes[index].start, is_last ? span.interval.end : span.nodes[index + 1].start});
    }
    if (!span.nodes.empty() && span.task().pass == Pass::forward && listed_.insert(&span.task()).second)
      add_idle_nodes(span);
  }

  /// Views, constants and nodes that are fused into later ones launch nothing. They are listed once.
  void add_idle_nodes(const Span& span) {
    std::set<graph::Origin> launched;
    for (const Span::Node& node : span.nodes) launched.insert(node.origin);
    for (const graph::Signature& signature : span.program->notes->signatures) {
      if (signature.origin < span.plan->stages[span.stage()].first_node ||
          signature.origin >= span.plan->end_of(span.stage(), model_.nodes.size()) ||
          launched.contains(signature.origin))
        continue;
      const auto next = std::ranges::find_if(
          span.nodes, [&](const Span::Node& node) { return node.origin > signature.origin; });
      const Time time = next != span.nodes.end() ? next->start : span.nodes.back().start;
      add_node(span, signature.origin, {time, time});
    }
  }

  void add_node(const Span& span, graph::Origin origin, Interval interval) {
    if (origin >= std::ssize(model_.nodes)) return;
    const bool backward = span.task().pass != Pass::forward;
    std::string& fields = node_texts_[{span.program->notes.get(), origin, backward}];
    if (fields.empty()) {
      const std::vector<graph::Signature>& signatures = span.program->notes->signatures;
      const auto found = std::ranges::lower_bound(signatures, origin, {}, &graph::Signature::origin);
      const graph::ModelNode& node = model_.nodes[origin];
      fields = fmt::format(
          R"("name":{},"args":{})",
          json_file::dump(node.name + (backward ? "_grad_kernel_time" : "_kernel_time")),
          json_file::dump(node_fields(
              node, origin, found != signatures.end() && found->origin == origin ? &*found : nullptr)));
    }
    add(R"("cat":"Node","ph":"X",{},"dur":{:.3f},{})", at(span, interval.start),
        microseconds(interval.end - interval.start), fields);
  }

  /// From the action that makes a message to the first that reads it.
  void add_arrows(std::span<const Span* const> spans) {
    std::map<std::tuple<const TraceContext*, std::int64_t, const Task*>, const Span*> actions;
    for (const Span* span : spans) {
      if (span->kind == Command::Kind::run)
        actions[{span->trace_context.get(), span->micro_batch, &span->task()}] = span;
    }
    for (const Span* from : spans) {
      if (from->kind != Command::Kind::run) continue;
      for (const int send : from->task().sends) {
        const auto to =
            actions.find({from->trace_context.get(), from->micro_batch, first_reader(*from->program, send)});
        if (to == actions.end()) continue;
        // An arrow holds on to the innermost slice at its time, and the very start is the action's own.
        add(R"("cat":"Transfer","ph":"s","name":"transfer","id":{},{})", ++identity_,
            at(*from, from->interval.start));
        add(R"("cat":"Transfer","ph":"f","bp":"e","name":"transfer","id":{},{})", identity_,
            at(*to->second, to->second->interval.start));
      }
    }
  }

  static const Task* first_reader(const Program& program, int index) {
    const Transfer& transfer = program.transfers[index];
    if (transfer.to == caller) return nullptr;
    for (const int task : program.tasks_of_stage[transfer.to]) {
      const auto is_read = [&](const Transfer::Piece& piece) {
        return piece.destination.space == Location::Space::block &&
               program.tasks[task].blocks_read.contains(piece.destination.index);
      };
      if (std::ranges::any_of(transfer.pieces, is_read)) return &program.tasks[task];
    }
    return nullptr;
  }

  void add_memory(std::span<const Span* const> spans) {
    for (auto row = rows_.begin(); const std::vector<Level>& levels : memory_in_use(spans)) {
      for (const auto& [time, held] : levels) {
        add(R"("ph":"C","name":"memory","pid":{},"ts":{:.3f},"args":{{"bytes in use":{},"of activations":{}}})",
            *row, microseconds(time - zero_), held.total().count(), held[memory::Use::activations].count());
      }
      ++row;
    }
  }

  void add_jobs() {
    std::map<const TraceContext*, Interval> jobs;
    for (const Span& span : recording_.spans()) {
      Interval& job = jobs.try_emplace(span.trace_context.get(), span.interval).first->second;
      job = {std::min(job.start, span.interval.start), std::max(job.end, span.interval.end)};
    }
    add(R"("ph":"M","name":"process_name","pid":1,"args":{{"name":"jobs"}})");
    for (const auto& [trace_context, interval] : jobs) {
      ++identity_;
      for (const auto& [phase, time] : {std::pair{'b', interval.start}, std::pair{'e', interval.end}}) {
        add(R"("cat":"Job","ph":"{}","name":{},"id":{},"pid":1,"ts":{:.3f})", phase,
            json_file::dump(trace_context->title()), identity_, microseconds(time - zero_));
      }
    }
  }

  const graph::Model& model_;
  const Recording& recording_;
  Time zero_ = Time::max();
  std::string events_;
  std::map<std::string, int> rows_by_name_;
  std::vector<int> rows_;  ///< By rank of the plan in hand.
  std::map<std::tuple<const NodeNotes*, graph::Origin, bool>, std::string> node_texts_;
  std::set<const Task*> listed_;
  std::size_t identity_ = 0;
};

}  // namespace

std::string to_trace(const graph::Model& model, const Recording& recording) {
  return TraceWriter{model, recording}.write();
}

}  // namespace troupe::pipeline
