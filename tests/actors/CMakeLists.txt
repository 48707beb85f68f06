troupe_test(actors CONCURRENCY LIBRARIES actor_simulation)

add_library(actor_simulation STATIC ../support/simulation.cpp)
target_include_directories(actor_simulation PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(actor_simulation PUBLIC troupe_actors)
