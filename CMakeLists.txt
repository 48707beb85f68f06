cmake_minimum_required(VERSION 3.25)
project(troupe VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "Trains and serves a model as a pipeline over several GPUs")

option(TROUPE_BUILD_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(TROUPE_PYTHON "Build the Python package, with nanobind" OFF)
set(TROUPE_SANITIZER "" CACHE STRING "address, thread, or empty for none")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)  # The same objects make the archive and the shared library.

# A file for each target builds several times as fast, and is what the tests cover.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

include(cmake/targets.cmake)
include(cmake/cuda.cmake)
include(cmake/onnx.cmake)

# A folder uses only the folders before it.
set(folders base trace memory io kernels graph actors links model
            pipeline/schedule pipeline/compile pipeline/plan pipeline/runtime pipeline/remote pipeline/observe
            pipeline/job pipeline/serve pipeline/generate pipeline/train)
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()
add_custom_target(troupe_layers ALL COMMAND ${CMAKE_COMMAND} -D ROOT=${PROJECT_SOURCE_DIR} -D "FOLDERS=${folders}"
                                            -P ${PROJECT_SOURCE_DIR}/cmake/layers.cmake VERBATIM)

include(cmake/library.cmake)
add_subdirectory(cli)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()
if(TROUPE_PYTHON)
  add_subdirectory(python)
endif()

if(TROUPE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
