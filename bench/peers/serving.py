"""Inference beside ONNX Runtime. Both are warm, read their inputs from memory, and never lack a request."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import huggingface_hub
import numpy as np
import onnxruntime

import command
from command import Arrays
from exports import Export, encoder_inputs, export
from peers.setting import Setting, helper
from peers.table import Goal, Row

MINILM = "Xenova/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Workload:
    files: Callable[[Path], Export]
    title: str
    unit: str
    items_per_row: int
    operations: float  # Of the plain algorithm, for each item.
    rows: int  # In a round.
    goal: Goal
    request_rows: tuple[int, ...] = (1, 2, 4, 8)  # Each side takes its best.
    tolerance: Callable[[Arrays], float] = lambda _request: 1e-4


def minilm(name: str) -> Path:
    return Path(huggingface_hub.hf_hub_download(MINILM, f"onnx/{name}.onnx"))


def quantized_minilm(folder: Path) -> Export:
    inputs = folder / "minilm-int8.npz"
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(inputs, allow_pickle=False, **encoder_inputs(MINILM))
    return Export(minilm("model_quantized"), inputs)


def quantization_error(request: Arrays) -> float:
    """Once a float's last bit has rounded an activation the other way, two runs drift apart by up to this."""
    quantized, exact = (
        open_session(minilm(name), "cpu", 1).run(None, request)[0] for name in ("model_quantized", "model")
    )
    return command.relative_error(quantized, exact)


GPT2 = Workload(partial(export, "gpt2"), "GPT-2 124M inference", "tokens/s", 128, 251.8e6, 32, Goal(1, 1.1))
RESNET50 = Workload(
    partial(export, "resnet50"), "ResNet-50 inference", "images/s", 1, 8.18e9, 64, Goal(1, 1.1)
)
RESNET50_SINGLY = replace(RESNET50, request_rows=(1,))
MINILM_INT8 = Workload(
    quantized_minilm, "MiniLM in int8", "tokens/s", 128, 0, 256, Goal(1, 1.1), tolerance=quantization_error
)


class Troupe:
    """A serving_bench that waits for orders."""

    def __init__(self, files: Export, setting: Setting, rows: int, replicas: int = 1) -> None:
        self.rows = rows
        self.replicas = replicas
        arguments = [
            helper("serving_bench"),
            files.model,
            files.inputs,
            setting.device_list,
            setting.threads,
            rows,
            replicas,
        ]
        self.process = subprocess.Popen(
            [str(part) for part in arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.communicate()

    def seconds(self, rows: int) -> float:
        assert self.process.stdin is not None and self.process.stdout is not None
        print(rows // self.rows, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline() or sys.exit("serving_bench failed"))

    def __str__(self) -> str:
        return f"requests of {self.rows}" + (f", {self.replicas} replicas" if self.replicas > 1 else "")


@dataclass(frozen=True)
class Rival:
    """ONNX Runtime, with a thread that calls each of `sessions`. One may be listed several times."""

    sessions: list[onnxruntime.InferenceSession]
    inputs: Arrays
    rows: int

    def seconds(self, rows: int) -> float:
        parts = command.split_rows(self.inputs, self.rows)
        calls = iter(range(rows // self.rows))

        def call(session: onnxruntime.InferenceSession) -> None:
            for index in calls:
                session.run(None, parts[index % len(parts)])

        with ThreadPoolExecutor(len(self.sessions)) as pool:
            start = time.perf_counter()
            list(pool.map(call, self.sessions))
            return time.perf_counter() - start

    def __str__(self) -> str:
        threads = self.sessions[0].get_session_options().intra_op_num_threads
        return f"{len(self.sessions)} x {threads} threads, calls of {self.rows}"


def open_session(model: Path, device: str, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    # Its threads spin during a call, but must leave the cores to troupe afterwards.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if device == "cpu":
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        sys.exit("on GPUs, install onnxruntime-gpu in place of onnxruntime")
    cuda = {"device_id": device.partition(":")[2] or 0, "use_tf32": 0}
    return onnxruntime.InferenceSession(model, options, providers=[("CUDAExecutionProvider", cuda)])


def rivals(work: Workload, files: Export, setting: Setting) -> Iterator[Rival]:
    """With the threads inside each call and side by side, and with small and large calls."""
    inputs = command.load_arrays(files.inputs)
    if setting.gpus:
        each = [open_session(files.model, gpu, 1) for gpu in setting.gpus]
        teams = [each, 2 * each]
    else:
        counts = sorted({1, setting.cores})
        teams = [count * [open_session(files.model, "cpu", setting.cores // count)] for count in counts]
    for team in teams:
        for rows in work.request_rows:
            rival = Rival(team, inputs, rows)
            rival.seconds(rows * len(team))  # Grows its arena.
            yield rival


Contender = TypeVar("Contender", Troupe, Rival)


def fastest(contenders: Iterator[Contender], rows: int) -> Contender:
    timed = []
    for contender in contenders:
        timed.append((contender.seconds(rows), contender))
        print(f"  {type(contender).__name__}, {contender}: {timed[-1][0]:.3f} s", file=sys.stderr)
    return min(timed, key=lambda entry: entry[0])[1]


def require_same_answer(work: Workload, files: Export, setting: Setting, rival: Rival, rows: int) -> None:
    request = command.split_rows(rival.inputs, rows)[0]
    with tempfile.TemporaryDirectory() as scratch:
        inputs, outputs = Path(scratch, "inputs.npz"), Path(scratch, "outputs.npz")
        np.savez(inputs, allow_pickle=False, **request)
        command.run(
            "run", files.model, "--input", inputs, "--output", outputs, "--micro-batches", 1, *setting.flags()
        )
        actual = command.load_arrays(outputs)
    session = rival.sessions[0]
    for output, expected in zip(session.get_outputs(), session.run(None, request), strict=True):
        error = command.relative_error(actual[output.name], expected)
        if not error <= work.tolerance(request):
            sys.exit(f"{output.name} differs from ONNX Runtime's by {error:.1e}, so the times mean nothing")


def compare(work: Workload, setting: Setting) -> list[Row]:
    files = work.files(setting.folder)
    rival = fastest(rivals(work, files, setting), work.rows // 2)
    with ExitStack() as stack:
        candidates = (stack.enter_context(Troupe(files, setting, rows)) for rows in work.request_rows)
        troupe = fastest(candidates, work.rows // 2)
        require_same_answer(work, files, setting, rival, troupe.rows)
        layouts = [troupe, stack.enter_context(Troupe(files, setting, troupe.rows, len(setting.devices)))]
        contenders: list[Troupe | Rival] = [*layouts, rival]
        layouts[1].seconds(work.rows // 2)
        rounds = [
            [work.rows * work.items_per_row / one.seconds(work.rows) for one in contenders]
            for _ in range(setting.rounds)
        ]
    *own, theirs = (list(speeds) for speeds in zip(*rounds, strict=True))
    peer = f"ONNX Runtime {onnxruntime.__version__}, {rival}"
    return [
        Row(f"{work.title}, {layout}", peer, work.unit, ours, theirs, work.goal, work.operations)
        for layout, ours in zip(layouts, own, strict=True)
    ]
