add_test(NAME gpu_check_script COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu_check_test.sh ${PROJECT_SOURCE_DIR}/scripts/gpu-check)

if(TROUPE_CUDA_FOUND)
  add_library(gpu_calls STATIC calls/common.cpp calls/comparison.cpp)
  target_include_directories(gpu_calls PUBLIC ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(gpu_calls PRIVATE troupe_kernels)
  target_include_directories(gpu_calls SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

  troupe_test(cuda CONCURRENCY LIBRARIES gpu_calls troupe_kernels troupe_links troupe_gpu_double)
  set_target_properties(cuda_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  if(TROUPE_SANITIZER STREQUAL thread)  # Those tests are long, and have one thread.
    set_tests_properties(cuda PROPERTIES ENVIRONMENT GTEST_FILTER=-*CheckOfEveryPrimitive*:CommonCalls.*)
  endif()
endif()

if(TROUPE_CUDA_KERNELS)
  foreach(check nccl calls)
    add_executable(gpu_${check}_check hardware/${check}_check.cpp)
    target_link_libraries(gpu_${check}_check PRIVATE gpu_calls troupe_links troupe_gpu)
    set_target_properties(gpu_${check}_check PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  endforeach()

  # The real libraries must load, and say why there is no GPU, wherever there is none.
  add_test(NAME cuda_without_gpu COMMAND gpu_nccl_check)
  set_tests_properties(cuda_without_gpu PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1
                       PASS_REGULAR_EXPRESSION "there is no cuda:0: ")

  if(CUDNN_FRONTEND_INCLUDE_DIR)
    add_subdirectory(deviceless)
  endif()
endif()
