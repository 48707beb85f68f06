find_package(Boost CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
set(libraries troupe_generate troupe_train troupe_test_models Boost::headers spdlog::spdlog)
if(TROUPE_CUDA_FOUND)
  troupe_test(api LIBRARIES ${libraries} troupe_gpu_double)
else()
  troupe_test(api LIBRARIES ${libraries})
  set_source_files_properties(gpu_test.cpp residence_test.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()
target_compile_options(api_test PRIVATE -O0)  # The work is the library's, and this builds in half the time.

add_subdirectory(load)
add_subdirectory(pages)
