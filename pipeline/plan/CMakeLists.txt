find_package(nlohmann_json CONFIG REQUIRED)
troupe_library(plan PUBLIC troupe_compile PRIVATE nlohmann_json::nlohmann_json)
