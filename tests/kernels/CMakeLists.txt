find_package(hwy CONFIG REQUIRED)
troupe_test(kernels LIBRARIES troupe_kernels hwy::hwy)
set_target_properties(kernels_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
troupe_test_under_avx2(kernels)
