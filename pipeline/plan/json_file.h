#pragma once

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/text.h"
#include "graph/model.h"
#include "io/file.h"

// What plan files, profiles and reports share.
namespace troupe::pipeline::json_file {

using Json = nlohmann::ordered_json;

/// On one line, unless it is given an indent. A model's names need not be valid UTF-8.
inline std::string dump(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// Nodes by their names as JSON holds them, which is with any invalid UTF-8 replaced.
inline std::map<std::string, graph::Origin> nodes_by_name(const graph::Model& model) {
  std::map<std::string, graph::Origin> nodes;
  for (graph::Origin node = 0; node < std::ssize(model.nodes); ++node)
    nodes.emplace(dump(model.nodes[node].name), node);
  return nodes;
}

inline std::int64_t integer(const Json& object, const char* key, std::int64_t least, std::int64_t most) {
  const Json& value = object.at(key);
  if (!value.is_number_integer() || value.get<double>() < static_cast<double>(least) ||
      value.get<double>() > static_cast<double>(most))
    refuse("\"{}\" must be a whole number from {} to {}", key, least, most);
  return value.get<std::int64_t>();
}

inline const Json::array_t& list(const Json& object, const char* key) {
  if (!object.at(key).is_array()) refuse("\"{}\" must be a list", key);
  return object.at(key).get_ref<const Json::array_t&>();
}

/// Gives `read` the contents of a file that says it is a `kind`, and names the file in every Refusal.
template <class Read>
auto read(const std::filesystem::path& path, const std::string& kind, int format, Read read) {
  constexpr int depth_max = 16;
  const std::string text = io::read_text(path);
  try {
    const auto limit_depth = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
      if (depth > depth_max) refuse("it is nested too deeply");
      return true;
    };
    const Json json = Json::parse(text, limit_depth, true, true);
    if (!json.is_object() || json.value("troupe", "") != kind)
      refuse("it is not one that --save-{} wrote", kind);
    if (integer(json, "format", 1, std::numeric_limits<int>::max()) > format)
      refuse("it has format {}, and this troupe reads up to {}; use a newer one, or make the file anew",
             dump(json.at("format")), format);
    return read(json);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    refuse("cannot use the {} {}: {}", kind, quote(path.string()),
           printable(message.substr(message.find(' ') + 1)));
  } catch (const Refusal& refusal) {
    refuse("cannot use the {} {}: {}", kind, quote(path.string()), refusal.what());
  }
}

}  // namespace troupe::pipeline::json_file
