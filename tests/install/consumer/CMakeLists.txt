cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(TROUPE_URL)
  include(FetchContent)
  FetchContent_Declare(troupe GIT_REPOSITORY ${TROUPE_URL} GIT_TAG ${TROUPE_TAG})
  FetchContent_MakeAvailable(troupe)
else()
  find_package(troupe 0.1 REQUIRED)
  set(CMAKE_UNITY_BUILD ON)
  add_subdirectory(cli)  # It needs nothing that is not installed.
endif()

add_executable(consumer custom_stages.cpp)
target_link_libraries(consumer PRIVATE troupe::troupe)

add_executable(shared_consumer custom_stages.cpp)
target_link_libraries(shared_consumer PRIVATE troupe::shared)
