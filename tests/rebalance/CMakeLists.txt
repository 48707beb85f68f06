if(TROUPE_CUDA_FOUND)
  troupe_test(rebalance CONCURRENCY LIBRARIES pipeline_scenarios troupe_observe troupe_gpu_double)
  target_compile_definitions(rebalance_test PRIVATE TROUPE_CUDA_DOUBLE)
else()
  troupe_test(rebalance CONCURRENCY LIBRARIES pipeline_scenarios troupe_observe)
endif()

# The decisions are tested with no threads, over thousands of steps.
if(TROUPE_SANITIZER)
  set_tests_properties(rebalance PROPERTIES ENVIRONMENT "GTEST_FILTER=Reports*:Rebalanced*")
  set_tests_properties(rebalance PROPERTIES COST 100) # It takes longest, so it starts first.
endif()
