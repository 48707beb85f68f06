troupe_library(runtime FOLDERS device stage PUBLIC troupe_plan troupe_actors troupe_links)
