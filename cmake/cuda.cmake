# Finds NVIDIA's libraries. TROUPE_CUDA_FOUND says that the CUDA back end's host code can be compiled, and
# TROUPE_CUDA_KERNELS that nvcc compiles its kernels too. See docs/gpu.md.
option(TROUPE_CUDA "Build the CUDA back end if the toolkit, cuDNN and NCCL are found" ON)
set(TROUPE_CUDA_FOUND OFF)
set(TROUPE_CUDA_KERNELS OFF)

if(TROUPE_CUDA)
  find_package(CUDAToolkit 12.0)
endif()
if(TROUPE_CUDA AND CUDAToolkit_FOUND)
  find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR})
  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
  if(CUDNN_INCLUDE_DIR AND NCCL_INCLUDE_DIR AND CUDNN_LIBRARY AND NCCL_LIBRARY)
    set(TROUPE_CUDA_FOUND ON)
  else()
    message(WARNING "The CUDA Toolkit is here, but cuDNN or NCCL is not, so troupe will use no GPU. "
                    "Install them, or add their folders to CMAKE_PREFIX_PATH.")
  endif()
endif()

# The sanitizers run the back end on its test double, which needs no nvcc.
if(TROUPE_CUDA_FOUND AND NOT TROUPE_SANITIZER)
  set(TROUPE_CUDA_KERNELS ON)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for the A100 and the H100, and PTX that newer GPUs compile on first use. Both come from that
    # one PTX, which spares a second pass over the source.
    set(CMAKE_CUDA_ARCHITECTURES 80)
    set(troupe_hopper_code --generate-code=arch=compute_80,code=sm_90)
  endif()
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "The CUDA compiler")
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # Only troupe_gpu links it.
  enable_language(CUDA)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake knows this only from 3.25.2.
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  set(CMAKE_CUDA_EXTENSIONS OFF)
endif()

# troupe_gpu_provider(NAME OBJECTS object_library... [LIBRARIES library...])
# The folders leave the functions of memory/cuda/gpus.h, kernels/cuda/library.h and links/cuda/clique.h
# undefined, and a program links exactly one provider of them:
#   troupe_gpu         real CUDA if it was found, and otherwise the same as troupe_gpu_absent
#   troupe_gpu_absent  finds no GPU
#   troupe_gpu_double  the CUDA back end on the test double (tests/cuda_double), if TROUPE_CUDA_FOUND
# A provider brings object files, since it both calls the folders' archives and is called by them.
function(troupe_gpu_provider name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "OBJECTS;LIBRARIES")
  add_library(${name} INTERFACE)
  foreach(objects IN LISTS arg_OBJECTS)
    target_link_libraries(${name} INTERFACE ${objects} $<TARGET_OBJECTS:${objects}>)
  endforeach()
  target_link_libraries(${name} INTERFACE ${arg_LIBRARIES})
endfunction()

file(GLOB absent_sources CONFIGURE_DEPENDS memory/cuda/absent.cpp kernels/cuda/absent.cpp links/cuda/absent.cpp)
add_library(troupe_cuda_absent OBJECT ${absent_sources})
target_link_libraries(troupe_cuda_absent PUBLIC troupe_base)
# A program that uses no kernels drops the functions that call them, and so need not link them.
target_compile_options(troupe_cuda_absent PRIVATE -ffunction-sections)
target_link_options(troupe_cuda_absent INTERFACE LINKER:--gc-sections)
troupe_gpu_provider(troupe_gpu_absent OBJECTS troupe_cuda_absent)

if(TROUPE_CUDA_FOUND)
  file(GLOB host_sources CONFIGURE_DEPENDS memory/cuda/*.cpp kernels/cuda/*.cpp links/cuda/*.cpp)
  list(REMOVE_ITEM host_sources ${absent_sources})
  add_library(troupe_cuda_host OBJECT ${host_sources})
  target_include_directories(troupe_cuda_host SYSTEM
                             PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${CUDNN_INCLUDE_DIR} ${NCCL_INCLUDE_DIR})
  target_link_libraries(troupe_cuda_host PUBLIC troupe_kernels)
endif()

if(TROUPE_CUDA_KERNELS)
  add_library(troupe_cuda_kernels OBJECT kernels/cuda/launchers.cu)
  target_link_libraries(troupe_cuda_kernels PRIVATE troupe_cuda_host)
  target_compile_options(troupe_cuda_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${troupe_hopper_code}>")
  set(troupe_cuda_libraries CUDA::cudart_static CUDA::cublasLt ${CUDNN_LIBRARY} ${NCCL_LIBRARY})

  # scripts/setup puts cuDNN's front end in the folder of the hint.
  find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${PROJECT_SOURCE_DIR}/build/cudnn-frontend/include)
  if(CUDNN_FRONTEND_INCLUDE_DIR)
    file(GLOB frontend_sources CONFIGURE_DEPENDS kernels/cuda/frontend/*.cpp)
    list(FILTER frontend_sources EXCLUDE REGEX "/absent.cpp$")
    target_sources(troupe_cuda_kernels PRIVATE ${frontend_sources})
    target_include_directories(troupe_cuda_kernels SYSTEM PRIVATE ${CUDNN_FRONTEND_INCLUDE_DIR})
    # It is slow to compile, and runs only until a graph has captured it.
    target_compile_options(troupe_cuda_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0;-DCUDNN_FRONTEND_SKIP_JSON_LIB>")
    list(APPEND troupe_cuda_libraries ${CUDA_nvrtc_LIBRARY})  # CUDA::nvrtc would link the driver too.
  else()
    message(WARNING "cuDNN's front end was not found, so attention and convolutions on a GPU will be far slower. "
                    "Run scripts/setup, or set CUDNN_FRONTEND_INCLUDE_DIR.")
    target_sources(troupe_cuda_kernels PRIVATE kernels/cuda/frontend/absent.cpp)
  endif()

  troupe_gpu_provider(troupe_gpu OBJECTS troupe_cuda_host troupe_cuda_kernels LIBRARIES ${troupe_cuda_libraries})
else()
  troupe_gpu_provider(troupe_gpu LIBRARIES troupe_gpu_absent)
endif()
