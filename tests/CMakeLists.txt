find_package(GTest CONFIG REQUIRED)
add_custom_target(concurrency_tests)

# A suite runs under the widest instruction set that the processor has. This adds NAME_avx2, which runs it with
# oneDNN and Highway held to AVX2.
function(troupe_test_under_avx2 name)
  if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    return()
  endif()
  find_package(hwy CONFIG REQUIRED)
  find_package(dnnl CONFIG REQUIRED)
  target_sources(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests/support/avx2.cpp)
  target_link_libraries(${name}_test PRIVATE hwy::hwy DNNL::dnnl)
  add_test(NAME ${name}_avx2 COMMAND ${name}_test --gtest_brief=1)
  set_tests_properties(${name}_avx2 PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=AVX2
                                               SKIP_REGULAR_EXPRESSION "nothing beyond AVX2")
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
