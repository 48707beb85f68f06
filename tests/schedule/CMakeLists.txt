troupe_test(schedule LIBRARIES troupe_cli troupe_generate troupe_train)
target_compile_definitions(schedule_test PRIVATE PYTORCH_SCHEDULES="${CMAKE_CURRENT_SOURCE_DIR}/pytorch")
