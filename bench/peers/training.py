"""Training beside PyTorch: its speed, its memory, and the time of an action that has next to no work."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import onnx
import torch

import command
from command import MIB
from peers import pytorch
from peers.jobs import GPT, GPT_OPERATIONS_PER_TOKEN, LAYERS, LEARNING_RATE, LENGTH, TINY, Job
from peers.pytorch import Result, Trial
from peers.setting import Setting
from peers.table import Goal, Row

WARM_UP_STEPS = 2
PEER_STEPS = 7
CAPS_IN_ALL_MIB = 124


def step_seconds(result: Result) -> float:
    return median(result.step_seconds[WARM_UP_STEPS:])


def tokens_per_second(result: Result) -> float:
    return GPT.rows * LENGTH / step_seconds(result)


def peak_mebibytes(result: Result) -> float:
    return result.peak_bytes / MIB


def train(job: Job, setting: Setting, *flags: object) -> Result:
    model, data = job.export(setting.folder)
    report, outcome = command.run(
        *("train", model, "--data", data, "--no-shuffle", "--lr", LEARNING_RATE, "--steps", job.steps),
        *("--batch-size", job.rows, "--micro-batches", job.micro_batches, *setting.flags(), *flags),
        "--no-save",
    )
    if setting.gpus:
        peak = sum(device["peak_bytes"] for device in report["devices"])
    else:
        peak = outcome.resident_bytes_max - command.idle_resident_bytes()
    return Result(report["step_seconds"], report["losses"], peak)


def run_peer(trials: list[Trial], setting: Setting) -> list[Result]:
    if trials[0].schedule is None:
        return pytorch.run(trials, setting.devices[:1], setting.cores)
    if len(setting.devices) < 2 or 0 < len(setting.gpus) < len(setting.devices):
        sys.exit("PyTorch's pipeline needs two devices or more, and no GPU twice")
    return pytorch.run(trials, setting.devices, setting.threads)


def run_checked(trial: Trial, setting: Setting, ours: Result) -> Result:
    (theirs,) = run_peer([trial], setting)
    error = command.relative_error(np.array(ours.losses[: trial.steps]), np.array(theirs.losses))
    if not error <= (2e-2 if trial.autocast else 1e-3):
        sys.exit(f"the losses differ from PyTorch's by {error:.1e}, so the figures mean nothing")
    return theirs


def fastest(trials: list[Trial], setting: Setting) -> Trial:
    brief = [replace(trial, steps=WARM_UP_STEPS + 2) for trial in trials]
    seconds = [min(result.step_seconds) for result in run_peer(brief, setting)]
    for trial, time in zip(trials, seconds, strict=True):
        print(f"  PyTorch, {describe(trial)}: {time:.3f} s", file=sys.stderr)
    return trials[seconds.index(min(seconds))]


def describe(trial: Trial) -> str:
    return trial.schedule or f"one process, batch in {trial.micro_batches}"


def compare_speed(setting: Setting) -> list[Row]:
    schedules = [
        name for name, stages in pytorch.STAGES_BY_RANK.items() if stages * len(setting.devices) <= LAYERS
    ]
    peers = [
        fastest([Trial(GPT.name, PEER_STEPS, GPT.micro_batches, name) for name in schedules], setting),
        fastest([Trial(GPT.name, PEER_STEPS, parts) for parts in (1, 2, 4, 8)], setting),
    ]
    rounds = []
    for _ in range(setting.rounds):
        ours = train(GPT, setting)
        results = [ours, *(run_checked(peer, setting, ours) for peer in peers)]
        rounds.append([tokens_per_second(result) for result in results])
    own, *others = (list(speeds) for speeds in zip(*rounds, strict=True))
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return [
        Row(
            "gpt-6m training",
            f"PyTorch {torch.__version__}, {describe(peer)}",
            "tokens/s",
            own,
            speeds,
            goal,
            GPT_OPERATIONS_PER_TOKEN,
        )
        for peer, speeds, goal in zip(
            peers, others, [Goal(1.8, 2) if has_avx512 else Goal(1.5, 1.6), Goal(1.15, 1.45)], strict=True
        )
    ]


def compare_autocast(setting: Setting) -> list[Row]:
    if not setting.gpus and not torch.cpu._is_avx512_bf16_supported():
        print("  skipped: this processor has no bf16 instructions", file=sys.stderr)
        return []
    peer = fastest([Trial(GPT.name, PEER_STEPS, parts, autocast=True) for parts in (1, 2, 4, 8)], setting)
    ours, theirs = [], []
    for _ in range(setting.rounds):
        own = train(GPT, setting, "--precision", "bf16")
        ours.append(tokens_per_second(own))
        theirs.append(tokens_per_second(run_checked(peer, setting, own)))
    name = f"PyTorch {torch.__version__}, autocast, {describe(peer)}"
    return [Row("gpt-6m training in bf16", name, "tokens/s", ours, theirs, Goal(1.3, 1.6))]


def compare_memory(setting: Setting) -> list[Row]:
    """troupe spends what memory it is offered on speed, so it runs with caps and without."""
    cap = CAPS_IN_ALL_MIB / len(setting.devices)
    lean = replace(setting, device_list=",".join(f"{device}@{cap:g}MiB" for device in setting.devices))
    capped, uncapped, peers = [], [], []
    for _ in range(setting.rounds):
        capped.append(train(GPT, lean))
        uncapped.append(train(GPT, setting))
        peers.append(run_checked(Trial(GPT.name, PEER_STEPS, GPT.micro_batches, "1F1B"), setting, capped[-1]))

    def row(work: str, unit: str, figure: Callable[[Result], float], ours: list[Result]) -> Row:
        return Row(work, "PyTorch, 1F1B", unit, list(map(figure, ours)), list(map(figure, peers)), None)

    peak = row(f"peak memory of gpt-6m training, with caps of {cap:g} MiB", "MiB", peak_mebibytes, capped)
    return [
        replace(peak, goal=Goal(0.7, 0.5)),
        row("its speed with those caps", "tokens/s", tokens_per_second, capped),
        row("its peak memory with no caps", "MiB", peak_mebibytes, uncapped),
    ]


def compare_actions(setting: Setting) -> list[Row]:
    """Each stage makes a forward and a backward pass of each micro-batch."""
    pair = replace(setting, device_list=",".join(setting.devices[:2]))
    second_layer = onnx.load(TINY.export(setting.folder)[0]).graph.node[-1].name
    ours, theirs = [], []
    for _ in range(setting.rounds):
        own = train(TINY, pair, "--schedule", "1f1b", "--cut", second_layer)
        peer = run_checked(Trial(TINY.name, PEER_STEPS, TINY.micro_batches, "1F1B"), pair, own)
        ours.append(step_seconds(own) / (2 * TINY.micro_batches) * 1e6)
        theirs.append(step_seconds(peer) / (2 * TINY.micro_batches) * 1e6)
    return [Row("time per action", "PyTorch, 1F1B", "µs", ours, theirs, Goal(1 / 70, 1 / 100))]


def separate_rows_per_second(job: Job, setting: Setting) -> float:
    """What the machine gives when all devices are busy and exchange nothing, at the pace of the slowest."""
    alone = [replace(setting, device_list=device) for device in setting.devices]
    with ThreadPoolExecutor(len(alone)) as pool:
        results = pool.map(partial(train, job), alone)
    return len(alone) * job.rows / max(map(step_seconds, results))


def compare_replicas(job: Job, setting: Setting) -> list[Row]:
    """Each device is a replica."""
    trials = [Trial(job.name, PEER_STEPS, parts, pytorch.DATA_PARALLEL) for parts in (1, 2, 4, 8)]
    peer = fastest(trials, setting)
    rounds = []
    for _ in range(setting.rounds):
        ours = train(job, setting, "--replicas", len(setting.devices))
        alone = train(job, replace(setting, device_list=setting.devices[0]))
        results = [ours, alone, train(job, setting), run_checked(peer, setting, ours)]
        speeds = [job.rows / step_seconds(result) for result in results]
        rounds.append([*speeds, separate_rows_per_second(job, setting)])
    own, *others = (list(speeds) for speeds in zip(*rounds, strict=True))
    peers = {
        "troupe on one device": Goal(0.85 * len(setting.devices), len(setting.devices)),
        "troupe as one pipeline": None,
        f"PyTorch {torch.__version__}, {describe(peer)}": Goal(1.2, 1.5),
        "troupe as a separate job on each device": None,
    }
    return [
        Row(f"{job.name} training on replicas", name, "rows/s", own, speeds, goal)
        for (name, goal), speeds in zip(peers.items(), others, strict=True)
    ]
