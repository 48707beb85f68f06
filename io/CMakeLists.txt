find_package(Protobuf REQUIRED)
find_package(ONNX CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(ZLIB REQUIRED)
# libzip's own CMake file insists on its command-line tools, which distributions package apart.
find_library(LIBZIP_LIBRARY zip REQUIRED)
troupe_library(io PUBLIC troupe_memory
               PRIVATE onnx_proto nlohmann_json::nlohmann_json ZLIB::ZLIB ${LIBZIP_LIBRARY})
