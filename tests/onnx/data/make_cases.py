"""Writes opset_N.onnx, with what ONNX 1.12's node tests leave out, and ONNX Runtime's answers beside it."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

random = np.random.default_rng(0)


def real(*shape):
    return random.uniform(-1.5, 1.5, shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def case(operator, *inputs, outputs=1, **attributes):
    """An input of None is left out."""
    return operator, inputs, outputs, attributes


def recurrent(operator, gates, *more, **attributes):
    weights = real(2, 2 * gates, 3), real(2, 2 * gates, 2), real(2, 4 * gates)
    lengths = ints(4, 1, 2, dtype=np.int32)
    attributes |= {"direction": "bidirectional", "hidden_size": 2, "outputs": 3 if operator == "LSTM" else 2}
    return case(operator, real(4, 3, 3), *weights, lengths, real(2, 3, 2), *more, **attributes)


def resize(*settings, **attributes):
    return case("Resize", real(1, 1, 5, 7), *settings, **attributes)


mask = random.random((3, 5)) < 0.7
mask[:, 0] = True
CASES = {
    9: [
        case("Slice", real(4, 5), starts=[1, -3], ends=[100, -1], axes=[0, 1]),
        case("Pad", real(2, 3), pads=[1, 0, 0, 2], value=0.5),
        case("Clip", real(8), min=-0.5),
        case("Softmax", real(2, 3, 2)),
        case("Split", real(5, 2), split=[2, 3], outputs=2),
        case("TopK", real(2, 5), k=2, outputs=2),
        case("Upsample", real(1, 1, 2, 3), floats(1, 1, 2, 1.5), mode="linear"),
        case("ReduceSum", real(2, 3, 2), axes=[0, 2], keepdims=0),
        case("GlobalLpPool", real(1, 2, 5)),
        case("Unsqueeze", real(2), axes=[2, 0]),
    ],
    23: [
        case("Attention", real(2, 4, 3, 4), real(2, 2, 5, 4), real(2, 2, 5, 2), mask),
        case(
            "Attention",
            real(1, 3, 8),
            real(1, 3, 4),
            real(1, 3, 4),
            q_num_heads=2,
            kv_num_heads=1,
            is_causal=1,
        ),
        case(
            "Attention",
            *(real(1, 2, 3, 2) for _ in "qkv"),
            real(3, 5),
            real(1, 2, 2, 2),
            real(1, 2, 2, 2),
            outputs=3,
        ),
        case("Attention", real(1, 1, 3, 4), real(1, 1, 5, 4), real(1, 1, 5, 2), softcap=0.7, scale=2.0),
        case("RotaryEmbedding", real(1, 2, 3, 4), real(5, 2), real(5, 2), ints([4, 0, 2])),
        case(
            "RotaryEmbedding",
            real(1, 2, 12),
            real(1, 2, 2),
            real(1, 2, 2),
            num_heads=2,
            interleaved=1,
            rotary_embedding_dim=4,
        ),
        case("RMSNormalization", real(2, 3, 4), real(3, 4), axis=1),
        case("LayerNormalization", real(2, 3, 4), real(4), outputs=3),
        case("GroupNormalization", real(2, 4, 3), real(4), real(4), num_groups=2),
        case("LpNormalization", real(3, 4), axis=0, p=1),
        case("LpNormalization", real(3, 4)),
        case("Gelu", real(8)),
        case("Gelu", real(8), approximate="tanh"),
        case("Mish", real(8) * 40),
        *(case(name, real(8) * 100) for name in ("Softplus", "Elu", "Selu", "Celu")),
        *(case(name, real(8) * 3) for name in ("HardSwish", "LeakyRelu", "Softsign", "Shrink")),
        case("PRelu", real(2, 3), real(3)),
        case("InstanceNormalization", real(2, 2, 3), real(2), real(2)),
        case("LRN", real(1, 4, 1, 2), size=3, alpha=0.5),
        case("CumSum", real(2, 3), np.int64(1), exclusive=1, reverse=1),
        case("Tile", real(2, 1), ints(2, 3)),
        case("SoftmaxCrossEntropyLoss", real(2, 3, 2), ints([2, -100], [0, 1]), ignore_index=-100),
        case("BitwiseNot", ints(0, 200, dtype=np.uint8)),
        case("BitwiseXor", ints(5, -9), ints(3)),
        case("Clip", real(8), None, np.float32(0.5)),
        case("Split", real(7), num_outputs=3, outputs=3),
        case("Slice", real(6), ints(2**63 - 1), ints(-(2**63)), ints(0), ints(-4)),
        case("Pad", real(3, 4), ints(2, 1), None, ints(-1), mode="wrap"),
        case("Pad", real(3, 4), ints(-1, 2, 1, -2)),
        case("CenterCropPad", real(5, 2), ints(2, 5)),
        case("ScatterElements", real(3, 4), ints([2, -1], [0, 2]), real(2, 2), reduction="max"),
        case("ScatterND", real(2, 3, 2), ints([1, -1], [1, 2]), real(2, 2), reduction="add"),
        case("GatherND", real(2, 3, 4), ints([[-1, 2]], [[0, -4]]), batch_dims=1),
        case("ReduceMax", real(2, 3, 2), ints(-1, 0)),
        case("ReduceLogSumExp", real(2, 3) * 100, ints(1), keepdims=0),
        case("Einsum", real(2, 3, 4), real(2, 4, 2), real(2), equation="...ij,...jk,k->...i"),
        case("Einsum", real(3, 2, 3), real(2, 4), equation="iji,jb"),
        case("Conv", real(1, 4, 7), real(6, 2, 3), real(6), group=2, strides=[2], auto_pad="SAME_LOWER"),
        case(
            "ConvTranspose",
            real(1, 4, 3, 2),
            real(4, 1, 3, 2),
            real(2),
            group=2,
            strides=[2, 3],
            pads=[1, 0, 0, 1],
            output_padding=[1, 2],
        ),
        case(
            "AveragePool",
            real(1, 1, 8),
            kernel_shape=[3],
            strides=[2],
            pads=[1, 1],
            ceil_mode=1,
            count_include_pad=1,
        ),
        case("AveragePool", real(1, 1, 5, 5), kernel_shape=[2, 2], dilations=[2, 1], pads=[1, 0, 0, 1]),
        case("MaxPool", real(2, 2, 5), kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1, outputs=2),
        case("LpPool", real(1, 2, 5), kernel_shape=[2], p=3),
        resize(
            None, floats(2, 3), axes=[2, 3], nearest_mode="floor", coordinate_transformation_mode="asymmetric"
        ),
        resize(None, None, ints(1, 1, 2, 3), mode="linear", antialias=1, exclude_outside=1),
        resize(None, None, ints(3, 9), axes=[2, 3], mode="cubic", keep_aspect_ratio_policy="not_larger"),
        resize(None, floats(1, 1, 0.5, 0.5), mode="linear", coordinate_transformation_mode="align_corners"),
        resize(
            None, floats(1, 1, 1.5, 0.5), mode="linear", coordinate_transformation_mode="half_pixel_symmetric"
        ),
        resize(
            floats(0, 0, 0.3, 0.1, 1, 1, 1.4, 0.9),
            None,
            ints(1, 1, 3, 3),
            mode="linear",
            extrapolation_value=9.0,
            coordinate_transformation_mode="tf_crop_and_resize",
        ),
        case("GridSample", real(1, 2, 2, 3, 2), real(1, 2, 1, 2, 3), padding_mode="reflection"),
        case("AffineGrid", real(2, 2, 3), ints(2, 1, 2, 3)),
        case("DequantizeLinear", ints([1, -2, 3, 100], dtype=np.int8), floats([0.5, 2]), block_size=2),
        recurrent("RNN", 1, activations=["Relu", "Tanh"]),
        recurrent("GRU", 3),
        recurrent("GRU", 3, linear_before_reset=1),
        recurrent("LSTM", 4, real(2, 3, 2), real(2, 6)),
        recurrent("LSTM", 4, clip=0.8),
    ],
    20: [
        case("NonMaxSuppression", real(2, 30, 4), real(2, 3, 30), ints(9), floats(0.2), floats(-0.5)),
        case("NonMaxSuppression", abs(real(1, 20, 4)), real(1, 1, 20), ints(99), center_point_box=1),
        case("Unique", random.integers(0, 2, (2, 9)), axis=1, sorted=0, outputs=4),
        case("Unique", random.integers(-3, 4, (3, 5)), outputs=4),
        *(
            case(
                "RoiAlign",
                real(2, 2, 6, 7),
                floats([-4, 1, 9, 12.5], [3, 2, 16, 3], [5, 5, 5.5, 5.5]),
                ints(1, 0, 1),
                output_height=2,
                output_width=3,
                spatial_scale=0.5,
                sampling_ratio=ratio,
                coordinate_transformation_mode=corners,
            )
            for ratio, corners in ((0, "half_pixel"), (2, "output_half_pixel"))
        ),
        case("Col2Im", real(2, 12, 6), ints(4, 5), ints(2, 3), strides=[2, 1], pads=[1, 0, 0, 0]),
        case("DFT", real(2, 60, 2)),
        case("DFT", real(1, 34, 2, 1), np.int64(38), np.int64(1), onesided=1),
        case("DFT", real(1, 19, 2), inverse=1),
        case("STFT", real(2, 50, 1), np.int64(7), real(20)),
        case("Det", real(2, 4, 4)),
    ],
}


def write(opset, cases):
    nodes, initializers = [], []
    for number, (operator, inputs, output_count, attributes) in enumerate(cases):
        names = ["" if array is None else f"{number}.{place}" for place, array in enumerate(inputs)]
        initializers += [
            numpy_helper.from_array(array, name) for name, array in zip(names, inputs, strict=True) if name
        ]
        outputs = [f"{operator}_{number}.{place}" for place in range(output_count)]
        nodes.append(helper.make_node(operator, names, outputs, **attributes))
    outputs = [output for node in nodes for output in node.output]
    graph = helper.make_graph(
        nodes, "cases", [], [onnx.ValueInfoProto(name=name) for name in outputs], initializers
    )
    path = Path(__file__).with_name(f"opset_{opset}.onnx")
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), path)
    answers = dict(zip(outputs, onnxruntime.InferenceSession(path).run(outputs, {}), strict=True))
    # ONNX Runtime's transforms are off by 1e-4 unless the length is a power of two, so ONNX's own stand in.
    weights = {one.name: numpy_helper.to_array(one) for one in initializers}
    for node in nodes:
        if node.op_type in ("DFT", "STFT"):
            (exact,) = ReferenceEvaluator(node, opsets={"": opset}).run(None, weights)
            np.testing.assert_allclose(answers[node.output[0]], exact, atol=1e-3)
            answers[node.output[0]] = exact
    np.savez_compressed(path.with_suffix(".npz"), **answers)


for opset, cases in CASES.items():
    write(opset, cases)
