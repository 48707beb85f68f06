troupe_library(model PUBLIC troupe_graph troupe_io PRIVATE troupe_onnx onnx_proto)
