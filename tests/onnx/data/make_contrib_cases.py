"""Writes four models with ONNX Runtime's own operators, and its answers beside them."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

random = np.random.default_rng(0)
STANDARD = {"DequantizeLinear", "MatMulInteger", "SimplifiedLayerNormalization"}


def real(*shape):
    return random.uniform(-1, 1, shape).astype(np.float32)


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


def codes(*shape, dtype=np.uint8):
    return random.integers(0, 256, shape).astype(dtype)


def nibbles(*shape, signed=True):
    values = random.integers(0, 16, shape) - (8 if signed else 0)
    return values.astype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4 if signed else TensorProto.UINT4))


def case(operator, *inputs, outputs=(0,), like=None, **attributes):
    """An input of None is left out. ONNX Runtime gets the inputs `like`, if it cannot take these."""
    return operator, inputs, like or inputs, outputs, attributes


def tables(length, half):
    angles = real(length, half) * 3
    return np.cos(angles), np.sin(angles)


def attention_cases():
    def attention(*more, **attributes):
        return case("Attention", real(2, 3, 4), real(4, 12), real(12), *more, num_heads=2, **attributes)

    return [
        attention(),
        attention(ints(2, 3), scale=0.9),
        attention(ints(3, 2, 1, 0)),
        attention(ints([1, 0, 1], [0, 1, 1]), None, real(1, 2, 3, 3), mask_filter_value=-2.0),
        attention(np.tile(ints([1, 0, 1], [0, 1, 1], [1, 1, 0]), (2, 1, 1))),
        attention(ints([1, 0, 1, 1, 1], [1] * 5), real(2, 2, 2, 2, 2), unidirectional=1, outputs=(0, 1)),
        case("Attention", real(1, 3, 4), real(4, 14), real(14), num_heads=2, qkv_hidden_sizes=[4, 4, 6]),
    ]


def multi_head_cases():
    def multi_head(*inputs, **attributes):
        return case("MultiHeadAttention", *inputs, num_heads=2, **attributes)

    def apart(packed):
        return [packed[:, :, :, part].reshape(2, 3, 4) for part in range(packed.shape[3])]

    def fresh(count=3):
        return real(2, count, 4), real(2, count, 4), real(2, count, 4)

    def past():
        return real(2, 2, 2, 2), real(2, 2, 2, 2)

    query, all_packed, two_packed, bias = real(2, 1, 4), real(2, 3, 2, 3, 2), real(2, 3, 2, 2, 2), real(12)
    return [
        multi_head(real(2, 3, 4), real(2, 2, 4), real(2, 2, 6), real(14), scale=0.9),
        multi_head(*fresh(), None, ints(2, 3), real(2, 1, 3, 3)),
        multi_head(*fresh(), None, ints([1, 0, 1], [1, 1, 0]), unidirectional=1),
        multi_head(*fresh(), real(12), None, None, *past(), unidirectional=1, outputs=(0, 1, 2)),
        multi_head(*fresh(1), None, ints([0, 1, 1], [1, 1, 1]), None, *past(), outputs=(0, 1, 2)),
        multi_head(real(2, 3, 4), *past(), real(12)),
        multi_head(all_packed, None, None, bias, like=[*apart(all_packed), bias]),
        multi_head(query, two_packed, like=[query, *apart(two_packed)]),
    ]


def group_query_cases():
    def group_query(count, totals, *more, room=None, packed=False, **attributes):
        """`totals` has each row's tokens with the new ones, and the given cache is `room` long."""
        rows, total = len(totals), max(*totals, count)
        shared, size = attributes.setdefault("kv_num_heads", 1), 16 if attributes.get("do_rotary") else 8
        fresh = [real(rows, count, heads * size) for heads in (2 * shared, shared, shared)]
        if packed:
            fresh = [np.concatenate(fresh, axis=2), None, None]
        past = [real(rows, shared, total - count if room is None else room, size) for _ in range(2)]
        lengths = ints(*totals) - 1, np.array(total, np.int32)
        return case(
            "GroupQueryAttention",
            *fresh,
            *past,
            *lengths,
            *more,
            num_heads=2 * shared,
            outputs=(0, 1, 2),
            **attributes,
        )

    return [
        group_query(3, [3], kv_num_heads=2, packed=True),
        group_query(3, [3, 2], scale=0.5),
        group_query(2, [2], room=4),
        group_query(1, [4, 2], *tables(4, 8), do_rotary=1),
        group_query(1, [3, 1], room=4),
        group_query(2, [4], *tables(4, 8), do_rotary=1, rotary_interleaved=1, packed=True),
        group_query(2, [2, 2], *tables(4, 8), ints([1, 3], [2, 0], dtype=np.int64), do_rotary=1),
        group_query(1, [2], *tables(4, 8), ints([3], dtype=np.int64), do_rotary=1),
        group_query(4, [4], local_window_size=2),
        group_query(1, [5, 3], local_window_size=2),
        group_query(2, [3], None, None, None, real(1, 2, 2, 3), softcap=0.5),
        group_query(2, [3], None, None, None, None, real(2)),
        group_query(2, [2], smooth_softmax=1),
        group_query(3, [3], causal=0),
    ]


def rotary_cases():
    positions = ints([0, 4, 2], [1, 1, 3], dtype=np.int64)
    return [
        case("RotaryEmbedding", real(2, 3, 8), positions, *tables(5, 2)),
        case("RotaryEmbedding", real(2, 2, 3, 4), ints(2, dtype=np.int64), *tables(5, 2), interleaved=1),
        case(
            "RotaryEmbedding", real(2, 3, 12), positions, *tables(5, 2), num_heads=2, rotary_embedding_dim=4
        ),
        case("RotaryEmbedding", real(2, 3, 4), positions, *tables(5, 2), scale=2.0),
    ]


def layer_cases():
    words, weights = ints([1, 4, 2], [0, 3, 3]), (real(5, 4), real(6, 4))
    mask, segments = ints([1, 1, 0], [1, 1, 1]), ints([0, 1, 1], [0, 0, 1])
    return [
        case(
            "SkipLayerNormalization", real(2, 3, 4), real(2, 3, 4), real(4), real(4), real(4), outputs=(0, 3)
        ),
        case("SkipLayerNormalization", real(2, 3, 4), real(3, 4), real(4), epsilon=0.1),
        case(
            "SkipSimplifiedLayerNormalization", real(2, 3, 4), real(2, 3, 4), real(4), real(4), outputs=(0, 3)
        ),
        case("SkipSimplifiedLayerNormalization", real(3, 4), real(3, 4), real(4), epsilon=0.1),
        case("SimplifiedLayerNormalization", real(2, 3, 4), real(4), epsilon=0.1, outputs=(0, 1)),
        case("SimplifiedLayerNormalization", real(2, 3, 4), real(3, 4), axis=1),
        case(
            "EmbedLayerNormalization",
            words,
            segments,
            *weights,
            real(2, 4),
            real(4),
            real(4),
            mask,
            outputs=(0, 1, 2),
        ),
        case(
            "EmbedLayerNormalization",
            words,
            None,
            *weights,
            None,
            real(4),
            real(4),
            None,
            ints([5, 0, 2]),
            outputs=(0, 1),
        ),
        case("Gelu", real(5) * 3),
        case("BiasGelu", real(2, 4) * 3, real(4)),
        case("FastGelu", real(5) * 3),
        case("FastGelu", real(2, 4) * 3, real(4)),
        case("QuickGelu", real(5) * 3),
        case("QuickGelu", real(5) * 3, alpha=1.0),
        case("FusedMatMul", real(2, 4, 3), real(2, 4), transA=1, transB=1, alpha=0.5),
        case("FusedMatMul", real(3, 2, 4), real(5, 2, 4), transBatchA=1, transBatchB=1, transB=1),
    ]


def quantized_cases():
    def n_bits(depth, block, bits, zero_points=None, bias=None, **attributes):
        blocks = -(-depth // block)
        given = {"packed": codes(3, -(-blocks * bits // 8)), "real": real(3, blocks) + 8}.get(zero_points)
        weights = codes(3, blocks, block * bits // 8), real(3, blocks) / 2**bits, given, None, bias
        return case(
            "MatMulNBits", real(2, depth), *weights, K=depth, N=3, bits=bits, block_size=block, **attributes
        )

    def dequantize(*inputs, **attributes):
        return case("DequantizeLinear", *inputs, **attributes)

    def gather(data, scales, *more, **attributes):
        return case(
            "GatherBlockQuantized", data, ints([3, -1], [0, 2]), scales, *more, block_size=16, **attributes
        )

    # Sums far beyond 2^24, which float32 could not make in one go.
    large = np.full((1, 601), 255, np.uint8), np.full((601, 2), 255, np.uint8), None, np.array(2, np.uint8)
    return [
        n_bits(32, 16, 4, accuracy_level=1),
        n_bits(43, 16, 4, "packed", real(3)),
        n_bits(64, 32, 4, "real"),
        n_bits(70, 128, 4, "packed"),
        n_bits(48, 16, 8),
        n_bits(48, 32, 8, "packed"),
        n_bits(80, 16, 2),
        n_bits(80, 16, 2, "packed"),
        dequantize(codes(9, 8), real(), codes()),
        dequantize(codes(9, 8, dtype=np.int8), real(9), codes(9, dtype=np.int8), axis=0),
        dequantize(nibbles(9, 16), real(3, 16), nibbles(3, 16), axis=0, block_size=4),
        dequantize(nibbles(5, 27, signed=False), real(5, 7), nibbles(5, 7, signed=False), block_size=4),
        gather(nibbles(5, 32), real(5, 2)),
        gather(nibbles(5, 48, signed=False), real(5, 3), nibbles(5, 3, signed=False)),
        gather(codes(5, 16), real(5, 2)),
        gather(codes(5, 24), real(5, 3), codes(5, 2)),
        gather(codes(5, 32), real(5, 2), bits=8),
        case("MatMulInteger", *large),
        case("MatMulInteger", codes(2, 300), codes(300, 3), codes(), codes(3)),
    ]


def packed_cases():
    """Wide enough for whole strips of columns and a rest, with a lone row and with tiles of rows."""

    def n_bits(rows, block, bits, level, zero_points):
        blocks = 128 // block
        # Steps of 1/127 of each block's largest, so that every way of rounding them to int8 is exact.
        left = random.integers(-127, 128, (rows, 128)).astype(np.float32) / 128
        left[:, ::32] = 127 / 128
        given = codes(70, -(-blocks * bits // 8)) if zero_points else None
        weights = codes(70, blocks, block * bits // 8), real(70, blocks) / 2**bits, given, None, real(70)
        sizes = {"K": 128, "N": 70, "bits": bits, "block_size": block}
        return case("MatMulNBits", left, *weights, accuracy_level=level, **sizes)

    return [
        n_bits(1, 32, 4, 4, zero_points=False),
        n_bits(7, 64, 4, 4, zero_points=True),
        n_bits(1, 128, 4, 1, zero_points=True),
        n_bits(7, 32, 8, 4, zero_points=True),
        n_bits(7, 32, 8, 1, zero_points=False),
    ]


def expert_cases():
    def moe(width, **attributes):
        layers = real(5, width, 8), real(5, width), real(5, 8, 6), real(5, 8)
        return case("MoE", real(2, 3, 8), real(6, 5) * 3, *layers, k=2, **attributes)

    def quantized(bits, blocks, zero_points=False, **attributes):
        def layer(rows, depth):
            scales = real(3, rows, depth // 16) if blocks else real(3, rows)
            return codes(3, rows, depth * bits // 8), scales / 2**bits, real(3, rows)

        points = (
            [None] * 3 + [codes(3, 64, 2 * bits // 8), codes(3, 32, 2 * bits // 8)] if zero_points else []
        )
        attributes |= {"block_size": 16} if blocks else {}
        operands = real(5, 32), real(5, 3) * 3, *layer(64, 32), *layer(32, 32), *points
        # ONNX Runtime's CPU provider normalises here whatever the attribute says.
        gated = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
        return case("QMoE", *operands, k=2, expert_weight_bits=bits, **gated, **attributes)

    return [
        moe(6),
        moe(6, activation_type="gelu", normalize_routing_weights=1),
        moe(6, activation_type="silu"),
        moe(6, activation_type="identity"),
        moe(12, activation_type="swiglu", swiglu_fusion=1, activation_alpha=1.702, activation_beta=1.0),
        moe(12, activation_type="swiglu", swiglu_fusion=1, swiglu_limit=0.5, normalize_routing_weights=1),
        quantized(4, blocks=False),
        quantized(8, blocks=False),
        quantized(4, blocks=True),
        quantized(4, blocks=True, zero_points=True),
    ]


def model_of(cases, for_runtime):
    nodes, initializers = [], []
    for number, (operator, own, like, wanted, attributes) in enumerate(cases):
        inputs = like if for_runtime else own
        names = ["" if array is None else f"{number}.{place}" for place, array in enumerate(inputs)]
        initializers += [
            numpy_helper.from_array(np.asarray(array), name)
            for name, array in zip(names, inputs, strict=True)
            if name
        ]
        outputs = [
            f"{operator}_{number}.{place}" if place in wanted else "" for place in range(max(wanted) + 1)
        ]
        domain = "" if operator in STANDARD else "com.microsoft"
        nodes.append(helper.make_node(operator, names, outputs, domain=domain, **attributes))
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "cases", [], outputs, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def write(name, cases):
    path = Path(__file__).with_name(f"{name}.onnx")
    onnx.save(model_of(cases, for_runtime=False), path)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model_of(cases, for_runtime=True).SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    np.savez_compressed(path.with_suffix(".npz"), **dict(zip(names, session.run(names, {}), strict=True)))


write(
    "contrib", attention_cases() + multi_head_cases() + group_query_cases() + rotary_cases() + layer_cases()
)
write("quantized", quantized_cases())
write("experts", expert_cases())
write("packed", packed_cases())
