find_package(Boost CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
set(gpus $<IF:$<BOOL:${TROUPE_CUDA_FOUND}>,troupe_gpu_double,troupe_gpu_absent>)
troupe_test(generate CONCURRENCY LIBRARIES troupe_generate troupe_test_models Boost::headers
                                           nlohmann_json::nlohmann_json ${gpus})
target_compile_definitions(generate_test PRIVATE DECODERS="${CMAKE_CURRENT_SOURCE_DIR}/data"
                                                 $<$<BOOL:${TROUPE_CUDA_FOUND}>:TROUPE_CUDA_DOUBLE>)

if(TROUPE_SANITIZER)  # The others prove graphs, on one thread.
  set_tests_properties(generate PROPERTIES ENVIRONMENT "GTEST_FILTER=Requests.*:*RandomTraffic*/0:*RandomTraffic*/1")
endif()
