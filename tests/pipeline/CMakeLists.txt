add_library(pipeline_scenarios STATIC scenarios/scenarios.cpp)
target_link_libraries(pipeline_scenarios PUBLIC formula_models actor_simulation troupe_serve troupe_train)

if(TROUPE_CUDA_FOUND)
  troupe_test(pipeline CONCURRENCY LIBRARIES pipeline_scenarios troupe_gpu_double)
  target_compile_definitions(pipeline_test PRIVATE TROUPE_CUDA_DOUBLE)
else()
  troupe_test(pipeline CONCURRENCY LIBRARIES pipeline_scenarios)
endif()

# For faults_test.cpp: open_backend, open_library and make_host_link.
target_link_options(pipeline_test PRIVATE
                    LINKER:--wrap=_ZN6troupe6memory12open_backendERKNS_6DeviceE
                    LINKER:--wrap=_ZN6troupe7kernels12open_libraryERNS_6memory7BackendERNS1_6StreamE
                    LINKER:--wrap=_ZN6troupe5links14make_host_linkEv)

# For scripts/gpu-check. Here it can only show that it works on host devices.
add_executable(gpu_pipeline_check hardware/pipeline_check.cpp)
target_link_libraries(gpu_pipeline_check PRIVATE pipeline_scenarios troupe_gpu)
set_target_properties(gpu_pipeline_check PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_test(NAME pipeline_check_on_host COMMAND gpu_pipeline_check cpu,cpu)
