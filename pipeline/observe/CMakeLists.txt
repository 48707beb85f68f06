find_package(nlohmann_json CONFIG REQUIRED)
troupe_library(observe FOLDERS profile PUBLIC troupe_runtime PRIVATE nlohmann_json::nlohmann_json)

# The page's three files become one string in the program.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/page.html page/page.css page/page.js)
file(READ page/page.css style)
file(READ page/page.js script)
file(READ page/page.html page)
string(CONFIGURE "${page}" page @ONLY)
configure_file(page/page_template.h.in page_template.h @ONLY)
target_include_directories(troupe_observe PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
