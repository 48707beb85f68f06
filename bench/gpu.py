"""Trains GPT-2 124M in bf16 on one GPU, with troupe and with PyTorch in turn, and prints a row for each.

It needs torch, onnx and numpy, and no network: the weights and the tokens are random. `troupe` is taken from
PATH. The exit status is 1 if the losses disagree, or if troupe leaves a call to a plain kernel.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import nn
from torch.nn import functional

HEAD_SIZE = 64
LEARNING_RATE = 1e-4

# troupe captures its graphs in the first two steps, and torch.compile compiles in the first.
WARM_UP_STEPS = 3


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        _, length, width = x.shape
        heads = [
            part.view(-1, length, int(width) // HEAD_SIZE, HEAD_SIZE) for part in self.project(x).chunk(3, 2)
        ]
        query, key, value = (head.transpose(1, 2) for head in heads)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).reshape(-1, length, width))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(options.vocabulary, options.width))
        self.places = nn.Parameter(0.02 * torch.randn(options.length, options.width))
        blocks = [Block(options.width) for _ in range(options.layers)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(options.width))
        # The exporter would make one weight of equal vectors.
        for parameter in self.body.parameters():
            parameter.data += 1e-3 * torch.randn_like(parameter)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(tokens, self.words) + self.places
        return functional.linear(self.body(x), self.words)


@dataclass(frozen=True)
class Run:
    losses: list[float]
    step_seconds: list[float]
    plain_kinds: set[str] = field(default_factory=set)  # Of the calls that no vendor library took.

    def seconds(self) -> list[float]:
        return self.step_seconds[WARM_UP_STEPS:]


def run_pytorch(start: Gpt2, tokens: torch.Tensor, options: argparse.Namespace, compiles: bool) -> Run:
    device = torch.device(options.device)
    model = copy.deepcopy(start).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            return functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    forward = torch.compile(loss_of) if compiles else loss_of
    run = Run([], [])
    for batch in tokens.to(device).split(options.rows):
        begun = time.perf_counter()
        total = torch.zeros((), device=device)
        for rows in batch.chunk(options.micro_batches):
            loss = forward(rows) * (len(rows) / len(batch))
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        run.losses.append(total.item())
        run.step_seconds.append(time.perf_counter() - begun)
    return run


def run_troupe(folder: Path, options: argparse.Namespace, stages: int, fast_paths: bool = True) -> Run:
    flags = {
        "--data": folder / "data.npz",
        "--report": folder / "report.json",
        "--devices": ",".join([options.device] * stages),
        "--precision": "bf16",
        "--batch-size": options.rows,
        "--micro-batches": options.micro_batches,
        "--lr": LEARNING_RATE,
    }
    command = ["troupe", "train", str(folder / "model.onnx"), "--no-shuffle", "--no-save", "--quiet"]
    subprocess.run(
        command + [str(word) for flag in flags.items() for word in flag],
        env=os.environ | {"TROUPE_GPU_FAST_PATHS": str(int(fast_paths))},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    report = json.loads((folder / "report.json").read_text())
    calls = [pair for device in report["devices"] for pair in device.get("calls", {}).items()]
    plain_kinds = {kind for kind, counts in calls if counts["plain"] > 0 and fast_paths}
    return Run(report["losses"], report["step_seconds"], plain_kinds)


def export(model: Gpt2, tokens: torch.Tensor, folder: Path) -> None:
    np.savez(folder / "data.npz", tokens=tokens[:, :-1], labels=tokens[:, 1:])
    torch.onnx.export(
        model,
        (tokens[:1, :-1],),
        folder / "model.onnx",
        input_names=["tokens"],
        dynamic_axes={"tokens": {0: "batch"}},
        dynamo=False,  # The newer exporter needs one more package.
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cpu, with small sizes, tries the script itself")
    sizes = {"layers": 12, "width": 768, "vocabulary": 50257, "length": 1024, "rows": 32, "micro-batches": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--steps", type=int, default=20, help="that are timed")
    runs = ["troupe", "two-stages", "no-fast-paths", "torch-compile"]
    parser.add_argument("--runs", nargs="+", choices=runs, default=runs, help="that follow eager PyTorch's")
    return parser.parse_args()


def print_row(name: str, run: Run, eager: Run, options: argparse.Namespace) -> None:
    rates = [options.rows * options.length / seconds for seconds in run.seconds()]
    ratio = median(eager.seconds()) / median(run.seconds())
    spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
    print(f"| {name} | {median(rates):,.0f} | {spread} | {ratio:.2f}x | {run.losses[-1]:.4f} |", flush=True)


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    model = Gpt2(options)
    # Few distinct tokens, so that the loss falls and shows whether training works.
    tokens = torch.randint(
        options.vocabulary // 8, (options.rows * (WARM_UP_STEPS + options.steps), options.length + 1)
    )
    print(f"On {torch.cuda.get_device_name(options.device) if options.device != 'cpu' else 'the host'}:\n")
    print("| | tokens/s | slowest to fastest step | over eager | last loss |\n|---|---|---|---|---|")
    eager = run_pytorch(model, tokens, options, compiles=False)
    print_row("torch-eager", eager, eager, options)

    faults = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if options.runs != ["torch-compile"]:
            export(model, tokens, folder)
        runs: dict[str, Callable[[], Run]] = {
            "troupe": lambda: run_troupe(folder, options, 1),
            "two-stages": lambda: run_troupe(folder, options, 2),
            "no-fast-paths": lambda: run_troupe(folder, options, 1, fast_paths=False),
            "torch-compile": lambda: run_pytorch(model, tokens, options, compiles=True),
        }
        for name in options.runs:
            torch.cuda.empty_cache()  # troupe plans within the memory that is free.
            run = runs[name]()
            print_row(name, run, eager, options)
            if not np.allclose(run.losses, eager.losses, rtol=5e-3):
                faults.append(f"{name}: the losses differ from PyTorch's, so its figures mean nothing")
            faults += [f"{name}: {kind} fell to a plain kernel" for kind in sorted(run.plain_kinds)]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
