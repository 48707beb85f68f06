#include "base/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

namespace troupe::log {

void write(Level level, std::string_view message) {
  static const auto standard_error = [] {
    auto logger =
        std::make_shared<spdlog::logger>("troupe", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    logger->set_pattern("%n: %v");
    return logger;
  }();
  const auto registered = spdlog::get("troupe");
  (registered ? registered : standard_error)
      ->log(level == Level::info ? spdlog::level::info : spdlog::level::warn, message);
}

}  // namespace troupe::log
