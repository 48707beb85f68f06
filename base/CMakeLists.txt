find_package(fmt CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
troupe_library(base PUBLIC fmt::fmt PRIVATE spdlog::spdlog)
if(fmt_VERSION VERSION_GREATER_EQUAL 11)  # Its core.h no longer brings fmt::format unasked.
  target_compile_definitions(troupe_base PUBLIC FMT_DEPRECATED_HEAVY_CORE)
endif()
