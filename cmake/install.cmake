# Installs the libraries, the program, the headers and the CMake package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/troupe)
set_target_properties(troupe_program troupe_shared PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS troupe_program)
install(TARGETS troupe_headers troupe_archive troupe_shared EXPORT troupe-targets
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(TARGET troupe_cuda)
  set_target_properties(troupe_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS troupe_cuda DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
install(DIRECTORY include/troupe TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT troupe-targets NAMESPACE troupe:: DESTINATION ${package_folder})
configure_file(cmake/install-config.cmake.in package/troupe-config.cmake @ONLY)
write_basic_package_version_file(package/troupe-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/onnx.cmake DESTINATION ${package_folder})
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder})

set(CPACK_GENERATOR TGZ)
set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
include(CPack)
