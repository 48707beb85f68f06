troupe_library(graph PUBLIC troupe_kernels)
add_subdirectory(onnx)
