find_package(nlohmann_json CONFIG REQUIRED)
troupe_library(train PUBLIC troupe_job PRIVATE troupe_onnx nlohmann_json::nlohmann_json)
