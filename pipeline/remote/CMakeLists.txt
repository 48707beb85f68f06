find_package(Boost 1.81 CONFIG REQUIRED)
find_package(cereal CONFIG REQUIRED)
troupe_library(remote PUBLIC troupe_runtime PRIVATE Boost::headers cereal::cereal)
target_compile_definitions(troupe_remote PRIVATE TROUPE_VERSION="${PROJECT_VERSION}")
