find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(hwy CONFIG REQUIRED)
find_package(dnnl CONFIG REQUIRED)
troupe_library(kernels FOLDERS portable host cuda/library_calls check
               PUBLIC troupe_memory PRIVATE OpenMP::OpenMP_CXX hwy::hwy DNNL::dnnl)

# Most of the time would go to parsing the same headers. Highway has vectors.cpp include itself.
set_target_properties(troupe_kernels PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(host/vectors.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
