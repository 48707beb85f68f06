find_path(TROUPE_ONNX_TESTDATA node/test_abs/model.onnx PATH_SUFFIXES share/libonnx-testdata/data REQUIRED
          DOC "ONNX's backend tests, as in the package libonnx-testdata")
find_package(Protobuf REQUIRED)
find_package(ONNX CONFIG REQUIRED)
troupe_test(onnx LIBRARIES troupe_serve troupe_train troupe_onnx troupe_io troupe_test_models onnx_proto)
target_compile_definitions(onnx_test PRIVATE TROUPE_ONNX_TESTDATA="${TROUPE_ONNX_TESTDATA}"
                                             TROUPE_ONNX_WHEEL="${PROJECT_SOURCE_DIR}/build/onnx-wheel"
                                             TROUPE_ONNX_CASES="${CMAKE_CURRENT_SOURCE_DIR}/data")
