"""Writes integers.onnx, whose products all have two quantised sides, and ONNX Runtime's answers."""

import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

random = np.random.default_rng(0)
nodes, initializers = [], []


def node(operator, *inputs, **attributes):
    names = []
    for given in inputs:
        if not isinstance(given, str):
            initializers.append(numpy_helper.from_array(np.asarray(given), f"w{len(initializers)}"))
        names.append(given if isinstance(given, str) else initializers[-1].name)
    nodes.append(helper.make_node(operator, names, [f"{operator}_{len(nodes)}"], **attributes))
    return nodes[-1].output[0]


def codes(*shape, dtype=np.uint8):
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def scales(*shape):
    """Powers of two, so that no order of multiplying them rounds."""
    return (2.0 ** random.integers(-8, -5, shape)).astype(np.float32)


def dequantized(*shape, axis=None, dtype=np.uint8):
    settings = () if axis is None else (shape[axis],)
    return node(
        "DequantizeLinear",
        codes(*shape, dtype=dtype),
        scales(*settings),
        codes(*settings, dtype=dtype),
        axis=axis,
    )


def qlinear(operator, left, right, right_settings, *bias, **attributes):
    sides = left, scales(), codes(), right, scales(*right_settings), codes(*right_settings) * 0 + 120
    return node(operator, *sides, np.float32(0.125), np.uint8(128), *bias, **attributes)


# Each operand has over 64 elements. Smaller ones are folded into floating point as the graph is built.
window = {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}
bias = random.standard_normal(32, np.float32)
outputs = [
    node("MatMulInteger", codes(2, 37, 70), codes(70, 45), codes(), codes(45)),
    node("MatMulInteger", codes(5, 33, dtype=np.int8), codes(33, 17, dtype=np.int8)),
    qlinear("QLinearMatMul", codes(3, 9, 40), codes(3, 40, 20), ()),
    node("ConvInteger", codes(2, 3, 7, 9), codes(4, 3, 3, 2), codes(), codes(), **window),
    node("ConvInteger", codes(1, 4, 41), codes(6, 2, 7), group=2),
    qlinear(
        "QLinearConv",
        codes(2, 4, 7, 9),
        codes(32, 2, 3, 2),
        (32,),
        codes(32).astype(np.int32),
        group=2,
        **window,
    ),
    node("MatMul", dequantized(2, 7, 50), dequantized(50, 19, axis=1, dtype=np.int8)),
    node("Gemm", dequantized(7, 50), dequantized(32, 50, axis=0), bias, transB=1),
    node("Conv", dequantized(2, 3, 7, 9), dequantized(32, 3, 3, 2, axis=0, dtype=np.int8), bias, **window),
]

graph = helper.make_graph(
    nodes, "cases", [], [onnx.ValueInfoProto(name=name) for name in outputs], initializers
)
path = Path(__file__).with_name("integers.onnx")
onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
answers = onnxruntime.InferenceSession(path, options).run(outputs, {})
np.savez_compressed(path.with_suffix(".npz"), **dict(zip(outputs, answers, strict=True)))
