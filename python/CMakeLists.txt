# The Python package, on the public headers alone. `cmake --install --component python` gives what a wheel holds.
find_package(Python 3.11 COMPONENTS Interpreter Development.Module REQUIRED)
find_package(nanobind CONFIG REQUIRED HINTS ${Python_SITELIB}/nanobind/cmake)
find_package(spdlog CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(_native NB_DOMAIN troupe NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_native PRIVATE troupe::shared spdlog::spdlog)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF
                                                        COMPILE_WARNING_AS_ERROR OFF)

# The program again, on the library that the module uses.
add_executable(troupe_packaged_program ../cli/program/main.cpp)
target_include_directories(troupe_packaged_program PRIVATE ../cli)
target_link_libraries(troupe_packaged_program PRIVATE troupe_cli troupe::shared)
set_target_properties(troupe_packaged_program PROPERTIES OUTPUT_NAME troupe-program)

set(component DESTINATION troupe COMPONENT python EXCLUDE_FROM_ALL)
set_target_properties(_native troupe_packaged_program PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS _native troupe_packaged_program ${component})
install(TARGETS troupe_shared LIBRARY ${component} NAMELINK_SKIP)
install(DIRECTORY troupe/ ${component} PATTERN __pycache__ EXCLUDE)

if(SKBUILD)  # A wheel holds no links, so the library's file has the name that is looked for.
  set_property(TARGET troupe_shared PROPERTY VERSION)
  set_property(TARGET troupe_shared PROPERTY SOVERSION)
endif()
if(TARGET troupe_cuda)
  # Where NVIDIA's own wheels put their libraries.
  set(folders cu${CUDAToolkit_VERSION_MAJOR} cublas cuda_nvrtc cudnn nccl)
  list(TRANSFORM folders REPLACE ".+" "$ORIGIN/../nvidia/\\0/lib")
  set_target_properties(troupe_cuda PROPERTIES INSTALL_RPATH "$ORIGIN;${folders}")
  install(TARGETS troupe_cuda ${component})
  add_dependencies(_native troupe_cuda)
endif()
