#pragma once

#include <nlohmann/json.hpp>

namespace troupe::pipeline {

/// On one line. A model's names need not be valid UTF-8.
inline std::string json_text(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

}  // namespace troupe::pipeline
