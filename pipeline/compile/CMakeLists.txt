troupe_library(compile FOLDERS flow layout PUBLIC troupe_graph troupe_io troupe_schedule)
