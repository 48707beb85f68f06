# A page's blocks of C++, one after another, are a program that must compile and run.
function(troupe_page_test name page)
  add_custom_command(OUTPUT ${name}.cpp DEPENDS ${page} extract.cmake VERBATIM
                     COMMAND ${CMAKE_COMMAND} -DPAGE=${page} -DSOURCE=${name}.cpp
                             -P ${CMAKE_CURRENT_SOURCE_DIR}/extract.cmake)
  add_executable(${name}_test ${name}.cpp)
  target_link_libraries(${name}_test PRIVATE troupe::troupe ${ARGN})
  target_compile_options(${name}_test PRIVATE -Og)
  # The lint only configures, so it would not find the source.
  set_target_properties(${name}_test PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()

troupe_page_test(guide ${PROJECT_SOURCE_DIR}/docs/guide.md Boost::headers)
troupe_page_test(readme ${PROJECT_SOURCE_DIR}/README.md)
