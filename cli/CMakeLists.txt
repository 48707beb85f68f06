# The program is written on the public headers alone, so this folder also builds against an installed troupe.
find_package(CLI11 CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp demo/*.cpp)
add_library(troupe_cli STATIC ${sources})
target_include_directories(troupe_cli PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(troupe_cli PRIVATE troupe::headers CLI11::CLI11 fmt::fmt)
target_compile_definitions(troupe_cli PRIVATE TROUPE_VERSION="${troupe_VERSION}" FMT_DEPRECATED_HEAVY_CORE)

# The demo learns the license, which no edit of the docs changes.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ../LICENSE)
file(READ ../LICENSE license)
configure_file(demo/text.h.in demo_text.h @ONLY)

add_executable(troupe_program program/main.cpp)
target_include_directories(troupe_program PRIVATE .)
target_link_libraries(troupe_program PRIVATE troupe_cli troupe::troupe)
set_target_properties(troupe_program PROPERTIES OUTPUT_NAME troupe RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
