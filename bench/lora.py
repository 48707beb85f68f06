"""Trains LoRA on SmolLM2-135M beside PEFT, from the same adapter and on the same cores.

pip install -r examples/requirements.txt .
python bench/lora.py
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

import numpy as np
import peft
import torch
import transformers

import exports
import troupe
from command import MIB, Checks

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORES = len(os.sched_getaffinity(0))
ROWS, LENGTH = 4, 256
LEARNING_RATE = 2e-4


@dataclass(frozen=True)
class Run:
    losses: list[float]
    step_seconds: float
    peak_bytes: int  # Above what the process held with its libraries imported.


def resident_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def timed(idle_bytes: int, step: Callable[[np.ndarray], float], batches: np.ndarray) -> Run:
    losses, seconds = [], []
    for batch in batches:
        started = time.perf_counter()
        losses.append(step(batch))
        seconds.append(time.perf_counter() - started)
    return Run(losses, float(np.median(seconds[1:])), resident_bytes("VmHWM") - idle_bytes)


def base_model() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype="float32", use_cache=False)


def run_peft(folder: Path, batches: np.ndarray) -> Run:
    idle_bytes = resident_bytes("VmRSS")
    model = peft.PeftModel.from_pretrained(base_model(), folder / "start", is_trainable=True)
    optimizer = torch.optim.AdamW(
        [one for one in model.parameters() if one.requires_grad], LEARNING_RATE, fused=True
    )

    def step(batch: np.ndarray) -> float:
        loss = model(torch.from_numpy(batch), labels=torch.from_numpy(batch)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return timed(idle_bytes, step, batches)


def inputs_of(batch: np.ndarray) -> dict[str, np.ndarray]:
    return {"input_ids": batch, "attention_mask": np.ones_like(batch)}


def run_troupe(folder: Path, batches: np.ndarray) -> Run:
    idle_bytes = resident_bytes("VmRSS")
    model = troupe.Model.from_pretrained(REPOSITORY, adapter=folder / "start")
    with troupe.Trainer(
        model, devices=["cpu"] * CORES, lr=LEARNING_RATE, labels="input_ids", shift_labels=True
    ) as trainer:
        run = timed(idle_bytes, lambda batch: trainer.step(inputs_of(batch)), batches)
        trainer.save_adapter(folder / "tuned")
    return run


def apart(work: Callable[[Path, np.ndarray], Run], folder: Path, batches: np.ndarray) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, folder, batches).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6)
    options, checks = parser.parse_args(), Checks()
    batches = exports.token_rows(REPOSITORY, ROWS * options.steps, LENGTH).reshape(-1, ROWS, LENGTH)
    troupe.Model.from_pretrained(REPOSITORY)  # So that the graph is in the cache.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.manual_seed(0)
        peft.get_peft_model(
            base_model(), peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        ).save_pretrained(folder / "start")
        for _ in range(options.rounds):
            theirs, own = apart(run_peft, folder, batches), apart(run_troupe, folder, batches)
            speeds = [ROWS * LENGTH / run.step_seconds for run in (own, theirs)]
            print(
                f"tokens/s: troupe {speeds[0]:.0f}, PEFT {speeds[1]:.0f}: {speeds[0] / speeds[1]:.2f} times"
            )
            print(
                f"peak MiB: troupe {own.peak_bytes / MIB:.0f}, PEFT {theirs.peak_bytes / MIB:.0f}: "
                f"{own.peak_bytes / theirs.peak_bytes:.2f}"
            )
            error = np.abs(np.subtract(own.losses, theirs.losses)).max()
            checks.expect(error < 1e-4, f"the losses are within {error:.1e} of PEFT's")
        with torch.no_grad():
            expected = peft.PeftModel.from_pretrained(base_model(), folder / "tuned")(
                torch.from_numpy(batches[0, :1])
            ).logits
        logits = troupe.Pipeline(troupe.Model.from_pretrained(REPOSITORY, adapter=folder / "tuned")).run(
            inputs_of(batches[0, :1])
        )["logits"]
        error = np.abs(logits - expected.numpy()).max() / float(expected.abs().max())
        checks.expect(
            error < 1e-4, f"PEFT loads the result, and its logits are within {error:.1e} of the largest"
        )
    checks.exit()


if __name__ == "__main__":
    main()
