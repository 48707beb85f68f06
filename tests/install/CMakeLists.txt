add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check installed ${PROJECT_BINARY_DIR})

# The check of the folders' order must fail if that is turned round.
add_test(NAME layers COMMAND ${CMAKE_COMMAND} -D ROOT=${PROJECT_SOURCE_DIR} -D "FOLDERS=trace;base"
                             -P ${PROJECT_SOURCE_DIR}/cmake/layers.cmake)
set_tests_properties(layers PROPERTIES PASS_REGULAR_EXPRESSION "trace/range.(h|cpp) has #include \"base/")
