find_package(Threads REQUIRED)
troupe_library(memory PUBLIC troupe_base troupe_trace Threads::Threads)
