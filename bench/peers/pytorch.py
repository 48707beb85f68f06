"""Trains a job in eager PyTorch, in fresh processes: one alone, or one for each rank of a pipeline
or of DistributedDataParallel."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn
from torch.distributed import pipelining

from peers.jobs import JOBS, LEARNING_RATE, Job

# The backward pass of a batch, which gives its loss where that is known.
Pass = Callable[[torch.Tensor, torch.Tensor], list[torch.Tensor]]

DATA_PARALLEL = "DistributedDataParallel"
STAGES_BY_RANK = {"GPipe": 1, "1F1B": 1, "Interleaved1F1B": 2, "InterleavedZeroBubble": 2, "ZBVZeroBubble": 2}


@dataclass(frozen=True)
class Trial:
    job: str
    steps: int
    micro_batches: int
    schedule: str | None = None  # None in one process.
    autocast: bool = False  # To bf16, in one process.


@dataclass(frozen=True)
class Result:
    step_seconds: list[float]
    losses: list[float]
    peak_bytes: int  # Above the idle process. It means something only for a process's first trial.


def accumulate(job: Job, trial: Trial, device: str) -> tuple[list[nn.Module], Pass]:
    model = nn.Sequential(*job.layers()).to(device)

    def backward(inputs: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
        losses = []
        for x, y in zip(inputs.chunk(trial.micro_batches), labels.chunk(trial.micro_batches), strict=True):
            with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=trial.autocast):
                loss = job.loss(model(x), y)
            (loss / trial.micro_batches).backward()
            losses.append(loss)
        return losses

    return [model], backward


def data_parallel(job: Job, trial: Trial, device: str) -> tuple[list[nn.Module], Pass]:
    """The micro-batches are each rank's own."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*job.layers()).to(device), gradient_as_bucket_view=True
    )

    def backward(inputs: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
        parts = [whole.chunk(ranks)[rank].chunk(trial.micro_batches) for whole in (inputs, labels)]
        losses = []
        for number, (x, y) in enumerate(zip(*parts, strict=True), 1):
            with model.no_sync() if number < trial.micro_batches else contextlib.nullcontext():
                losses.append(job.loss(model(x), y))
                (losses[-1] / trial.micro_batches).backward()
        mean = torch.stack(losses).detach().mean() / ranks
        distributed.all_reduce(mean)
        return [mean]

    return [model], backward


def pipeline(job: Job, trial: Trial, device: str) -> tuple[list[nn.Module], Pass]:
    assert trial.schedule is not None
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    count = ranks * STAGES_BY_RANK[trial.schedule]
    own = [rank, count - 1 - rank] if trial.schedule == "ZBVZeroBubble" else list(range(rank, count, ranks))
    layers = job.layers()
    shares = np.array_split(range(len(layers)), count)
    modules = [nn.Sequential(*(layers[layer] for layer in shares[stage])).to(device) for stage in own]
    stages = [
        pipelining.PipelineStage(module, stage, count, torch.device(device))
        for module, stage in zip(modules, own, strict=True)
    ]
    kind = getattr(pipelining, f"Schedule{trial.schedule}")
    schedule = kind(stages if len(stages) > 1 else stages[0], trial.micro_batches, loss_fn=job.loss)

    def backward(inputs: torch.Tensor, labels: torch.Tensor) -> list[torch.Tensor]:
        losses: list[torch.Tensor] = []
        target = labels if count - 1 in own else None
        schedule.step(*([inputs] if 0 in own else []), target=target, losses=losses, return_outputs=False)
        return losses

    return modules, backward


def train(job: Job, trial: Trial, device: str) -> tuple[list[float], list[float]]:
    make = {None: accumulate, DATA_PARALLEL: data_parallel}.get(trial.schedule, pipeline)
    modules, backward = make(job, trial, device)
    optimizer = torch.optim.AdamW(nn.ModuleList(modules).parameters(), LEARNING_RATE, fused=True)
    inputs, labels = (torch.from_numpy(array).to(device).split(job.rows) for array in job.data())
    ends, losses = [time.perf_counter()], []
    for step in range(trial.steps):
        parts = backward(inputs[step], labels[step])
        optimizer.step()
        optimizer.zero_grad()
        if device != "cpu":
            torch.cuda.synchronize()
        losses += [torch.stack(parts).mean().item()] if parts else []
        ends.append(time.perf_counter())
    return np.diff(ends).tolist(), losses


def peak_bytes(device: str) -> int:
    if device != "cpu":
        return int(torch.cuda.max_memory_allocated(device))
    (line,) = (
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")
    )
    return int(line.split()[1]) * 1024


def work(
    rank: int,
    trials: list[Trial],
    devices: list[str],
    threads: int,
    store: Path,
    results: SimpleQueue[object],
) -> None:
    device = devices[rank]
    torch.set_num_threads(threads)
    if device != "cpu":
        torch.cuda.set_device(device)
    if trials[0].schedule:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        backend = "gloo" if device == "cpu" else "nccl"
        distributed.init_process_group(backend, store.as_uri(), rank=rank, world_size=len(devices))
    # What PyTorch imports on first use belongs to the idle process.
    idle_job = replace(
        JOBS["two-layers"], make_layers=lambda: [nn.Linear(8, 8) for _ in range(2 * len(devices))]
    )
    train(idle_job, replace(trials[0], steps=1, micro_batches=2 * len(devices)), device)
    idle = peak_bytes(device)
    results.put(
        [Result(*train(JOBS[trial.job], trial, device), peak_bytes(device) - idle) for trial in trials]
    )
    if trials[0].schedule:
        distributed.destroy_process_group()


def run(trials: list[Trial], devices: list[str], threads: int) -> list[Result]:
    """The trials are all of pipelines, or else all for the one device."""
    context = torch.multiprocessing.get_context("forkserver")
    # These take seconds to import.
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.pipelining", "transformers"])
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (trials, devices, threads, Path(scratch, "store"), results)
        torch.multiprocessing.start_processes(work, arguments, len(devices), start_method="forkserver")
    by_trial = zip(*(results.get() for _ in devices), strict=True)
    return [
        replace(max(ranks, key=lambda one: len(one.losses)), peak_bytes=sum(one.peak_bytes for one in ranks))
        for ranks in by_trial
    ]
