troupe_library(generate PUBLIC troupe_serve)
