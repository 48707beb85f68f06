find_package(Protobuf REQUIRED)
find_package(ONNX CONFIG REQUIRED)
troupe_library(onnx FOLDERS operators contrib PUBLIC troupe_graph PRIVATE troupe_io onnx_proto)

# Formulas need no protobuf, so they are compiled apart from the importer.
file(GLOB importer *.cpp)
file(GLOB formulas operators/*.cpp contrib/*.cpp)
set_source_files_properties(${importer} PROPERTIES UNITY_GROUP importer)
set_source_files_properties(${formulas} PROPERTIES UNITY_GROUP formulas)
set_target_properties(troupe_onnx PROPERTIES UNITY_BUILD_MODE GROUP)
