find_package(benchmark CONFIG REQUIRED)
find_package(dnnl CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_executable(kernels_bench kernels.cpp)
target_link_libraries(kernels_bench PRIVATE troupe_kernels troupe_gpu_absent benchmark::benchmark DNNL::dnnl
                                            OpenMP::OpenMP_CXX)

add_executable(rebalance_bench rebalance.cpp)
target_link_libraries(rebalance_bench PRIVATE pipeline_scenarios troupe_gpu_absent)

add_executable(waiting_bench waiting.cpp)
target_link_libraries(waiting_bench PRIVATE troupe_serve troupe_train troupe_schedule troupe_gpu_absent)

add_executable(serving_bench serving.cpp)
target_link_libraries(serving_bench PRIVATE troupe_serve troupe_train troupe_io troupe_gpu)

add_executable(lengths_bench lengths.cpp)
target_link_libraries(lengths_bench PRIVATE troupe::troupe)

if(TROUPE_CUDA_FOUND)
  add_executable(launches_bench launches.cpp)
  target_link_libraries(launches_bench PRIVATE troupe_serve troupe_train troupe_gpu_double)
endif()

add_executable(peak_bench peak.cpp)
target_compile_options(peak_bench PRIVATE -O2 -ffp-contract=fast)
