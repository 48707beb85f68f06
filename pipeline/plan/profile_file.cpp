#include "pipeline/plan/profile_file.h"

#include <numeric>

#include "base/table.h"
#include "pipeline/plan/json_file.h"

namespace troupe::pipeline {
namespace {

using json_file::Json;

constexpr int profile_format = 1;

constexpr std::array phase_keys{"forward", "input_gradient", "weight_gradient", "update"};

constexpr std::array size_keys{
    std::pair{"input_bytes", &NodeSizes::inputs}, std::pair{"weight_bytes", &NodeSizes::initializers},
    std::pair{"output_bytes", &NodeSizes::outputs}, std::pair{"temporary_bytes", &NodeSizes::temporaries}};

double quantity(const Json& object, const char* key, double least = 0, double most = 1e20) {
  const auto number = object.at(key).get<double>();
  if (number < least || number > most)
    refuse("\"{}\" must be from {} to {}, not {}", key, least, most, number);
  return number;
}

Json hardware_json(const Device& device) {
  return {{"name", to_string(device)}, {"threads", device.threads}};
}

Device read_hardware(const Json& json) {
  Device device = parse_devices(json.at("name").get<std::string>()).front();
  device.threads = static_cast<int>(json_file::integer(json, "threads", 0, 4096));
  return device;
}

Json node_json(const Profile::Node& node, const std::string& name) {
  Json json{{"name", name}};
  for (const auto& [key, size] : size_keys) json[key] = (node.sizes.*size).count();
  for (std::size_t phase = 0; phase < phase_keys.size(); ++phase) {
    const auto& [seconds, cost] = node.timings[phase];
    if (cost.launches == 0) continue;
    json[phase_keys[phase]] = {{"seconds", seconds},
                               {"flops", cost.matrix_operations},
                               {"bytes", cost.bytes_moved},
                               {"launches", cost.launches}};
  }
  return json;
}

Profile::Node read_node(const Json& json) {
  constexpr double seconds_max = 1e6;
  Profile::Node node;
  for (const auto& [key, size] : size_keys)
    node.sizes.*size = Bytes(json_file::integer(json, key, 0, std::int64_t{1} << 62));
  for (std::size_t phase = 0; phase < phase_keys.size(); ++phase) {
    if (!json.contains(phase_keys[phase])) continue;
    const Json& timing = json.at(phase_keys[phase]);
    node.timings[phase] = {
        quantity(timing, "seconds", 0, seconds_max),
        {quantity(timing, "flops"), quantity(timing, "bytes"), quantity(timing, "launches", 1)}};
  }
  return node;
}

Profile::Sample read_sample(const Json& json, const graph::Model& model) {
  const std::map<std::string, graph::Origin> nodes = json_file::nodes_by_name(model);
  Profile::Sample sample{json_file::integer(json, "rows", 0, std::int64_t{1} << 62),
                         std::vector<Profile::Node>(model.nodes.size())};
  for (const Json& entry : json_file::list(json, "nodes")) {
    const auto found = nodes.find(json_file::dump(entry.at("name")));
    if (found == nodes.end())
      refuse("it is for another model, which has the node {}", quote(entry.at("name").get<std::string>()));
    sample.nodes[found->second] = read_node(entry);
  }
  return sample;
}

std::string milliseconds(double seconds) {
  return seconds > 0 ? fmt::format("{:.3f} ms", 1e3 * seconds) : "-";
}

/// A table whose rows go on with a time for each phase that was measured.
class PhaseTable {
 public:
  PhaseTable(const Profile& profile, const std::string& alignments, std::vector<std::string> heading)
      : phase_count_(profile.samples.back().total(Phase::update).seconds > 0 ? all_phases.size() : 1),
        table_(alignments + std::string(phase_count_, 'r')) {
    constexpr std::array names{"forward", "input gradient", "weight gradient", "update"};
    heading.insert(heading.end(), names.begin(), names.begin() + phase_count_);
    table_.add(std::move(heading));
  }

  void add(std::vector<std::string> row, const Profile::Node& node) {
    for (std::size_t phase = 0; phase < phase_count_; ++phase)
      row.push_back(milliseconds(node.timings[phase].seconds));
    table_.add(std::move(row));
  }

  std::string text() const { return table_.text(); }

 private:
  std::size_t phase_count_;
  Table table_;
};

std::string slowest_nodes_table(const Profile& profile, const graph::Model& model) {
  constexpr std::size_t shown_max = 15;
  const Profile::Sample& sample = profile.samples.back();
  std::vector<std::size_t> slowest(sample.nodes.size());
  std::iota(slowest.begin(), slowest.end(), 0);
  std::ranges::stable_sort(slowest, std::greater{},
                           [&](std::size_t node) { return sample.nodes[node].seconds(); });
  slowest.resize(std::min(slowest.size(), shown_max));
  PhaseTable table{profile, "llrrr", {"node", "type", "weights", "outputs", "temporaries"}};
  for (const std::size_t node : slowest) {
    const NodeSizes& sizes = sample.nodes[node].sizes;
    table.add({printable(model.nodes[node].name), printable(model.nodes[node].operator_type),
               to_string(sizes.initializers), to_string(sizes.outputs), to_string(sizes.temporaries)},
              sample.nodes[node]);
  }
  return fmt::format("The slowest {} of {}, for {}:\n\n{}", slowest.size(),
                     counted(sample.nodes.size(), "node"), counted(sample.rows, "row"), table.text());
}

}  // namespace

std::string to_json(const Profile& profile, const graph::Model& model) {
  Json json{{"troupe", "profile"}, {"format", profile_format}, {"device", hardware_json(profile.device)}};
  for (const auto& [device, slowdown] : profile.peers)
    json["peers"].emplace_back(hardware_json(device))["slowdown"] = slowdown;
  if (profile.link)
    json["link"] = {{"bytes_per_second", profile.link->bytes_per_second},
                    {"latency_seconds", profile.link->latency_seconds}};
  for (const Profile::Sample& sample : profile.samples) {
    Json& nodes = json["samples"].emplace_back(Json{{"rows", sample.rows}})["nodes"];
    for (std::size_t node = 0; node < sample.nodes.size(); ++node)
      nodes.push_back(node_json(sample.nodes[node], model.nodes[node].name));
  }
  return json_file::dump(json, 1) + '\n';
}

Profile read_profile(const std::filesystem::path& path, const graph::Model& model) {
  return json_file::read(path, "profile", profile_format, [&](const Json& json) {
    Profile profile{read_hardware(json.at("device"))};
    for (const Json& entry : json_file::list(json, "samples"))
      profile.samples.push_back(read_sample(entry, model));
    if (profile.samples.empty()) refuse("it has no samples");
    std::ranges::stable_sort(profile.samples, {}, &Profile::Sample::rows);
    if (profile.samples.size() > 1 && profile.samples.front().rows == 0)
      refuse("one of its samples has no rows");
    for (const Json& entry : json.value("peers", Json::array()))
      profile.peers.push_back({read_hardware(entry), quantity(entry, "slowdown", 1e-6, 1e6)});
    if (json.contains("link"))
      profile.link = {quantity(json.at("link"), "bytes_per_second", 1),
                      quantity(json.at("link"), "latency_seconds", 0, 1e3)};
    return profile;
  });
}

std::string profile_table(const Profile& profile, const graph::Model& model) {
  PhaseTable totals{profile, "r", {"rows"}};
  for (const Profile::Sample& sample : profile.samples) {
    Profile::Node all;
    for (const Phase phase : all_phases) all.timings[static_cast<int>(phase)] = sample.total(phase);
    totals.add({std::to_string(sample.rows)}, all);
  }
  const Device& device = profile.device;
  std::string text =
      fmt::format("One micro-batch on {}{}:\n\n{}\n{}", to_string(device),
                  device.kind == DeviceKind::host ? " with " + counted(device.threads, "thread") : "",
                  totals.text(), slowest_nodes_table(profile, model));
  if (profile.link) {
    text += fmt::format("\nThe slowest link carries {}/s, after {:.0f} us.\n",
                        to_string(Bytes{static_cast<std::size_t>(profile.link->bytes_per_second)}),
                        1e6 * profile.link->latency_seconds);
  }
  return text;
}

}  // namespace troupe::pipeline
