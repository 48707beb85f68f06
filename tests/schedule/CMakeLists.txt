troupe_test(schedule LIBRARIES troupe_schedule troupe_report troupe_train troupe_io)
target_sources(schedule_test PRIVATE ${PROJECT_SOURCE_DIR}/src/cli/schedule_command.cpp)
target_compile_definitions(schedule_test PRIVATE PYTORCH_SCHEDULES="${CMAKE_CURRENT_SOURCE_DIR}/pytorch")
