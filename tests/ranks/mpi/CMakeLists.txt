find_package(nlohmann_json CONFIG REQUIRED)
troupe_test(mpi LIBRARIES troupe_cli troupe_generate troupe_train troupe_io troupe_test_models nlohmann_json::nlohmann_json)
add_dependencies(mpi_test troupe_program across_ranks)
target_compile_definitions(mpi_test PRIVATE
                           CLI_FIXTURES="${PROJECT_SOURCE_DIR}/tests/cli/data"
                           MPIRUN="${CMAKE_CURRENT_SOURCE_DIR}/mpirun"
                           TROUPE_PROGRAM="$<TARGET_FILE:troupe_program>"
                           RANKS_EXAMPLE="$<TARGET_FILE:across_ranks>")
