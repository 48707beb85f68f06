# Gathers the folders' objects into the archive troupe::troupe and the shared library troupe::shared.

# What a program that links the archive needs. The package's own file finds the same.
set(troupe_packages Threads fmt spdlog ZLIB OpenMP hwy dnnl)
if(TARGET MPI::MPI_CXX)
  list(APPEND troupe_packages MPI)
endif()
if(TROUPE_CUDA_KERNELS)
  list(APPEND troupe_packages CUDAToolkit)
endif()
foreach(package IN LISTS troupe_packages)
  find_package(${package} REQUIRED)
endforeach()

set(parts "")
set(libraries "")
set(open troupe_generate troupe_train)
while(NOT open STREQUAL "")
  list(POP_FRONT open part)
  if(NOT part MATCHES "^troupe_")
    list(APPEND libraries ${part})
  elseif(NOT part IN_LIST parts)
    list(APPEND parts ${part})
    get_target_property(used ${part} LINK_LIBRARIES)
    list(APPEND open ${used})
  endif()
endwhile()
list(REMOVE_DUPLICATES libraries)
list(FILTER libraries EXCLUDE REGEX "^(Boost|cereal|nlohmann_json)::")  # They are only headers.
list(TRANSFORM parts REPLACE ".+" "$<TARGET_OBJECTS:\\0>")

add_library(troupe_headers INTERFACE)
target_compile_features(troupe_headers INTERFACE cxx_std_20)
target_include_directories(troupe_headers INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(troupe_headers PROPERTIES EXPORT_NAME headers)

add_library(troupe_archive STATIC ${parts})
set_target_properties(troupe_archive PROPERTIES EXPORT_NAME troupe)

add_library(troupe_shared SHARED ${parts})
set_target_properties(troupe_shared PROPERTIES EXPORT_NAME shared VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
                      LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(troupe_shared PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map
                                          $<$<NOT:$<BOOL:${TROUPE_SANITIZER}>>:LINKER:--no-undefined>)

# The archive holds the CUDA back end, and the shared library loads it from a file beside itself.
if(TROUPE_CUDA_KERNELS)
  set(back_end $<TARGET_OBJECTS:troupe_cuda_host> $<TARGET_OBJECTS:troupe_cuda_kernels>)
  target_sources(troupe_archive PRIVATE ${back_end})
  target_link_libraries(troupe_archive PRIVATE ${troupe_cuda_libraries})

  set(plugin ${PROJECT_SOURCE_DIR}/links/cuda/plugin)
  add_library(troupe_cuda MODULE ${plugin}/entry_points.cpp ${back_end})
  set_target_properties(troupe_cuda PROPERTIES OUTPUT_NAME troupe_cuda-${PROJECT_VERSION})
  target_link_libraries(troupe_cuda PRIVATE troupe_shared ${troupe_cuda_libraries} fmt::fmt)
  target_link_options(troupe_cuda PRIVATE LINKER:--version-script=${plugin}/exports.map LINKER:--no-undefined)
  target_include_directories(troupe_cuda PRIVATE ${PROJECT_SOURCE_DIR})

  add_library(troupe_cuda_loader OBJECT ${plugin}/loader.cpp)
  target_link_libraries(troupe_cuda_loader PRIVATE troupe_base)
  target_compile_definitions(troupe_cuda_loader PRIVATE TROUPE_VERSION="${PROJECT_VERSION}")
  target_sources(troupe_shared PRIVATE $<TARGET_OBJECTS:troupe_cuda_loader>)
else()
  target_sources(troupe_archive PRIVATE $<TARGET_OBJECTS:troupe_cuda_absent>)
  target_sources(troupe_shared PRIVATE $<TARGET_OBJECTS:troupe_cuda_absent>)
endif()

foreach(library troupe_archive troupe_shared)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME troupe LINKER_LANGUAGE CXX)
  target_link_libraries(${library} PUBLIC troupe_headers PRIVATE ${libraries})
  add_dependencies(${library} troupe_layers)
endforeach()
add_library(troupe::headers ALIAS troupe_headers)
add_library(troupe::troupe ALIAS troupe_archive)
add_library(troupe::shared ALIAS troupe_shared)
