find_package(nlohmann_json CONFIG REQUIRED)
set(gpus $<IF:$<BOOL:${TROUPE_CUDA_FOUND}>,troupe_gpu_double,troupe_gpu_absent>)
troupe_test(seeing LIBRARIES troupe_cli troupe_generate troupe_train troupe_test_models nlohmann_json::nlohmann_json ${gpus})
target_compile_definitions(seeing_test PRIVATE CLI_FIXTURES="${PROJECT_SOURCE_DIR}/tests/cli/data"
                                               $<$<BOOL:${TROUPE_CUDA_FOUND}>:TROUPE_CUDA_DOUBLE>)

if(NVTX_INCLUDE_DIR)
  add_library(nvtx_listener SHARED nvtx/listener.cpp)
  target_include_directories(nvtx_listener SYSTEM PRIVATE ${NVTX_INCLUDE_DIR})
  target_sources(seeing_test PRIVATE nvtx/nvtx_test.cpp)
  target_link_libraries(seeing_test PRIVATE nvtx_listener)
  target_compile_definitions(seeing_test PRIVATE NVTX_LISTENER="$<TARGET_FILE:nvtx_listener>")
endif()
