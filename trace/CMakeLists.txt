troupe_library(trace PUBLIC troupe_base PRIVATE ${CMAKE_DL_LIBS})

find_path(NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NVTX_INCLUDE_DIR)
  target_include_directories(troupe_trace SYSTEM PRIVATE ${NVTX_INCLUDE_DIR})
  target_compile_definitions(troupe_trace PRIVATE TROUPE_NVTX)
endif()
