find_package(nlohmann_json CONFIG REQUIRED)
troupe_library(train PUBLIC troupe_run PRIVATE troupe_onnx nlohmann_json::nlohmann_json)
