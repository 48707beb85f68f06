troupe_library(graph FOLDERS decoder PUBLIC troupe_kernels)
add_subdirectory(onnx)
