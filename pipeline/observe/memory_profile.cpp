#include "pipeline/observe/memory_profile.h"

#include "pipeline/plan/json_file.h"
#include "pipeline/plan/tensor_map.h"

namespace troupe::pipeline {
namespace {

/// Listing each tensor at each step of its life is quadratic, so beyond this many events steps are skipped.
constexpr std::int64_t listings_max = 200'000;

std::string name_of_state(const StateTensor& tensor, const graph::Model& model) {
  if (tensor.key.kind == StateKey::Kind::pages)
    return fmt::format("pages of attention {}", tensor.key.number);
  const std::string& name = model.parameters[tensor.key.parameter].name;
  switch (tensor.key.kind) {
    case StateKey::Kind::weight:
      return tensor.type.element == model.parameters[tensor.key.parameter].type.element
                 ? name
                 : fmt::format("{} as {}", name, to_string(tensor.type.element));
    case StateKey::Kind::gradient:
      return fmt::format("gradient of {} in {}", name, model.nodes[tensor.key.number].name);
    default: return fmt::format("moment {} of {}", tensor.key.number, name);
  }
}

std::string name_of_entry(const TensorMap::Entry& entry, const graph::Model& model) {
  using Role = TensorMap::Entry::Role;
  if (entry.role == Role::received) return entry.name.empty() ? "message" : entry.name;
  if (entry.role == Role::literals) return "constants";
  const std::string node = entry.pass ? model.nodes[entry.origin].name : "update";
  return entry.role == Role::workspace ? "workspace of " + node : node;
}

class MemoryTrace {
 public:
  explicit MemoryTrace(const graph::Model& model) : model_(model) {}

  /// These tensors are allocated one by one and last throughout, so they are drawn end to end, once.
  void add_state(const std::string& device, int rank, memory::Use use, std::span<const StateTensor> tensors,
                 std::int64_t step_count) {
    if (tensors.empty()) return;
    begin_process(device, rank, to_string(use));
    Bytes end;
    Bytes used;
    for (const StateTensor& tensor : tensors) {
      const TensorMap::Entry entry{.use = use,
                                   .stage = tensor.stage,
                                   .offset = end,
                                   .size = tensor.type.bytes(),
                                   .last_step = step_count - 1};
      list(0, fields_of(entry, name_of_state(tensor, model_), ""));
      used += entry.size;
      end += memory::aligned(entry.size);
    }
    summarize(0, end, used);
  }

  void add_arena(const std::string& device, int rank, const TensorMap& map, Bytes total,
                 std::int64_t stride) {
    begin_process(device, rank, "activations");
    const std::vector<Bytes> live = map.live_bytes();
    const std::int64_t fullest = std::ranges::max_element(live) - live.begin();
    std::vector<Bytes> used(map.step_count);
    const auto is_drawn = [&](std::int64_t step) { return step % stride == 0 || step == fullest; };
    for (const TensorMap::Entry& entry : map.entries) {
      const std::string action =
          entry.pass
              ? fmt::format(R"(,"action":"{}")",
                            to_string(Action{entry.stage, *entry.pass, static_cast<int>(entry.micro_batch)}))
              : "";
      const std::string fields = fields_of(entry, name_of_entry(entry, model_),
                                           fmt::format(R"(,"micro_batch":{}{})", entry.micro_batch, action));
      for (std::int64_t step = entry.first_step; step <= entry.last_step; ++step) {
        used[step] += entry.size;
        if (step == entry.first_step || is_drawn(step)) list(step, fields);
      }
    }
    for (std::int64_t step = 0; step < map.step_count; ++step) summarize(step, total, used[step]);
  }

  std::string finish() && { return std::move(text_) + "\n]\n"; }

 private:
  void add_event(std::string_view event) {
    text_ += text_.size() > 1 ? ",\n" : "\n";
    text_ += event;
  }

  void begin_process(const std::string& device, int rank, const std::string& kind) {
    add_event(fmt::format(
        R"({{"ph":"M","pid":{},"name":"process_name","args":{{"name":"{} {}","device":{},"class":"{}"}}}})",
        ++process_, device, kind, rank, kind));
  }

  static std::string fields_of(const TensorMap::Entry& entry, const std::string& name,
                               const std::string& more) {
    return fmt::format(
        R"("name":{0},"ts":{1},"dur":{2},"args":{{"name":{0},"offset":{1},"size":{2},"first_step":{3},"last_step":{4},)"
        R"("use":"{5}","stage":{6}{7}}})",
        json_file::dump(name), entry.offset.count(), entry.size.count(), entry.first_step, entry.last_step,
        to_string(entry.use), entry.stage, more);
  }

  void list(std::int64_t step, const std::string& fields) {
    add_event(fmt::format(R"({{"ph":"X","pid":{},"tid":{},{}}})", process_, step, fields));
  }

  /// It lies to the left of offset 0, where it covers no tensor.
  void summarize(std::int64_t step, Bytes total, Bytes used) {
    list(
        step,
        fmt::format(
            R"("name":"Summary","ts":-{0},"dur":{0},"args":{{"total_bytes":{1},"used_bytes":{2},"free_bytes":{3}}})",
            total.count() / 50 + 1, total.count(), used.count(), (total - used).count()));
  }

  const graph::Model& model_;
  std::string text_ = "[";
  int process_ = 0;
};

}  // namespace

std::string memory_profile(const graph::Model& model, const Plan& plan, const std::set<StateTensor>& state,
                           const GlobalOrder& global_order) {
  const std::vector<TensorMap> maps = map_tensors(global_order, plan);
  std::int64_t listings = 1;
  for (const TensorMap& map : maps) {
    for (const TensorMap::Entry& entry : map.entries) listings += entry.last_step - entry.first_step;
  }
  MemoryTrace trace{model};
  for (int rank = 0; rank < std::ssize(maps); ++rank) {
    const std::string device = fmt::format("device {} ({})", rank, to_string(plan.devices[rank]));
    for (const memory::Use use : memory::all_uses) {
      std::vector<StateTensor> tensors;
      std::ranges::copy_if(state, std::back_inserter(tensors), [&](const StateTensor& tensor) {
        return plan.rank_of(tensor.stage) == rank && tensor.key.use() == use;
      });
      trace.add_state(device, rank, use, tensors, maps[rank].step_count);
    }
    trace.add_arena(device, rank, maps[rank], global_order.arenas[rank].total(),
                    divide_up(listings, listings_max));
  }
  return std::move(trace).finish();
}

}  // namespace troupe::pipeline
