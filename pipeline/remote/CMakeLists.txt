# Generated while configuring, so that the linter, which builds nothing, finds the header.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS control.proto)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/control.pb.cc)
if(${CMAKE_CURRENT_SOURCE_DIR}/control.proto IS_NEWER_THAN ${generated})
  get_target_property(protoc protobuf::protoc LOCATION)
  execute_process(COMMAND ${protoc} --cpp_out=${CMAKE_CURRENT_BINARY_DIR} control.proto
                  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)
endif()
add_library(troupe_control STATIC ${generated})
set_target_properties(troupe_control PROPERTIES UNITY_BUILD OFF)
target_compile_options(troupe_control PRIVATE -w -O1)
target_include_directories(troupe_control SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(troupe_control PUBLIC protobuf::libprotobuf)

find_package(Boost 1.74 CONFIG REQUIRED)
troupe_library(remote PUBLIC troupe_runtime PRIVATE troupe_control Boost::headers)
target_compile_definitions(troupe_remote PRIVATE TROUPE_VERSION="${PROJECT_VERSION}")
