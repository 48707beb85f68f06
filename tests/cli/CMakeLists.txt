find_package(nlohmann_json CONFIG REQUIRED)
troupe_test(cli LIBRARIES troupe_cli troupe_generate troupe_train troupe_io troupe_test_models nlohmann_json::nlohmann_json)
target_compile_definitions(cli_test PRIVATE CLI_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/data")

add_test(NAME kills COMMAND ${PROJECT_SOURCE_DIR}/scripts/kill-check 5 $<TARGET_FILE:troupe_program>)
