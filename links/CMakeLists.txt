troupe_library(links PUBLIC troupe_memory)
add_subdirectory(mpi)
