find_package(nlohmann_json CONFIG REQUIRED)
troupe_test(planner LIBRARIES troupe_cli troupe_generate troupe_train troupe_onnx troupe_observe troupe_test_models formula_models
                              nlohmann_json::nlohmann_json)
target_compile_definitions(planner_test PRIVATE PLANNER_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/data")

# workspaces.cpp stands in for kernels::workspace_bytes(const Device&, const Call&).
set(workspace_symbol _ZN6troupe7kernels15workspace_bytesERKNS_6DeviceERKNS0_4CallE)
set_source_files_properties(workspaces.cpp PROPERTIES COMPILE_DEFINITIONS WORKSPACE_SYMBOL="${workspace_symbol}")
target_link_options(planner_test PRIVATE LINKER:--wrap=${workspace_symbol})

troupe_test_under_avx2(planner)
