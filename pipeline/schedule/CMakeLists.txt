troupe_library(schedule PUBLIC troupe_base PRIVATE troupe_io)
