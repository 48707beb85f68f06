# Once the test has loaded this under the driver's name, cuDNN finds it and no other.
add_library(stand_in_driver SHARED driver.cpp)
target_include_directories(stand_in_driver PUBLIC ${PROJECT_SOURCE_DIR}/tests)
set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_executable(cudnn_test cudnn_test.cpp)
target_link_libraries(cudnn_test PRIVATE stand_in_driver gpu_calls troupe_links troupe_gpu GTest::gmock_main)
add_test(NAME cudnn COMMAND cudnn_test --gtest_brief=1)
