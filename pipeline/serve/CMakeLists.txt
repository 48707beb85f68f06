troupe_library(serve PUBLIC troupe_job)
