cmake_minimum_required(VERSION 3.25)
project(troupe VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "Trains and serves a model as a pipeline over several GPUs")

option(TROUPE_BUILD_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
set(TROUPE_SANITIZER "" CACHE STRING "address, thread, or empty for none")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A file for each target builds several times as fast, and is what the tests cover.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

include(cmake/targets.cmake)
include(cmake/cuda.cmake)
include(cmake/onnx.cmake)

# A folder uses only the folders before it.
add_subdirectory(src/base)
add_subdirectory(src/trace)
add_subdirectory(src/memory)
add_subdirectory(src/io)
add_subdirectory(src/kernels)
add_subdirectory(src/graph)
add_subdirectory(src/actors)
add_subdirectory(src/links)
add_subdirectory(src/pipeline)
add_subdirectory(src/cli)
include(cmake/install.cmake)

if(TROUPE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
