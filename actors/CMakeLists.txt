find_package(Threads REQUIRED)
find_package(Boost 1.74 CONFIG REQUIRED)
troupe_library(actors PUBLIC troupe_base PRIVATE troupe_trace Boost::headers Threads::Threads)
