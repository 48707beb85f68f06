find_package(Threads REQUIRED)
find_package(Boost 1.74 CONFIG REQUIRED)
troupe_library(actors PUBLIC troupe_base PRIVATE troupe_trace Boost::headers Threads::Threads)

# GCC warns that ThreadSanitizer does not see Asio's fences. It sees the mailboxes' locks, which is enough.
if(TROUPE_SANITIZER)
  target_compile_options(troupe_actors PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
endif()
