"""Decodes from a Llama on one GPU, with troupe and with PyTorch's eager mode and a preallocated cache.

It needs torch, onnx and numpy, and no network: the weights and the tokens are random. `troupe` is taken from
PATH. The exit status is 1 if a token of troupe's is not PyTorch's likeliest, to within rounding.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

HEAD_SIZE = 64
HEADS_IN_GROUP = 4

# How far below the largest logit a token's may be. The logits' deviation is about 0.6.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.1}


def normalized(x: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return x * cos + torch.cat([-x[..., HEAD_SIZE // 2 :], x[..., : HEAD_SIZE // 2]], -1) * sin


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.widths = [width, width // HEADS_IN_GROUP, width // HEADS_IN_GROUP]
        self.project = nn.Linear(width, sum(self.widths), bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(
        self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, cache: torch.Tensor | None, start: int
    ) -> torch.Tensor:
        rows, length, _ = x.shape
        parts = zip(self.project(normalized(x)).split(self.widths, -1), self.widths, strict=True)
        query, key, value = (
            part.view(rows, length, width // HEAD_SIZE, HEAD_SIZE).transpose(1, 2) for part, width in parts
        )
        query, key = rotated(query, cos, sin), rotated(key, cos, sin)
        if cache is None:
            key, value = (part.repeat_interleave(HEADS_IN_GROUP, 1) for part in (key, value))
        else:
            cache[0, :, :, start : start + length], cache[1, :, :, start : start + length] = key, value
            key, value = cache[:, :, :, : start + length]
        attended = functional.scaled_dot_product_attention(
            query, key, value, is_causal=start == 0, enable_gqa=cache is not None
        )
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        y = normalized(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.words = nn.Embedding(options.vocabulary, options.width)
        self.blocks = nn.ModuleList(Block(options.width) for _ in range(options.layers))
        self.head = nn.Linear(options.width, options.vocabulary, bias=False)
        frequencies = 1e4 ** -torch.arange(0, 1, 2 / HEAD_SIZE).repeat(2)
        angles = torch.arange(options.prompt + options.tokens)[:, None] * frequencies
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """It has no further arguments, since the exporter would make inputs of them."""
        return self.logits(tokens, None, 0)

    def logits(self, tokens: torch.Tensor, caches: torch.Tensor | None, start: int) -> torch.Tensor:
        x, end = self.words(tokens), start + tokens.shape[1]
        for layer, block in enumerate(self.blocks):
            x = block(
                x, self.cos[start:end], self.sin[start:end], None if caches is None else caches[layer], start
            )
        return self.head(normalized(x if caches is None else x[:, -1:]))


def time_pytorch(model: Llama, prompts: torch.Tensor, options: argparse.Namespace) -> float:
    heads = options.width // HEAD_SIZE // HEADS_IN_GROUP
    caches = model.cos.new_zeros(options.layers, 2, len(prompts), heads, len(model.cos), HEAD_SIZE)
    begun, tokens, start = time.perf_counter(), prompts, 0
    for _ in range(options.tokens):
        tokens, start = model.logits(tokens, caches, start).argmax(-1), start + tokens.shape[1]
        tokens.tolist()  # As for troupe, each token reaches the host.
    return time.perf_counter() - begun


def run_troupe(
    folder: Path, prompts: torch.Tensor, precision: str, options: argparse.Namespace
) -> tuple[float, torch.Tensor]:
    np.savez(folder / "prompts.npz", input_ids=prompts.cpu())
    flags = {
        "--input": folder / "prompts.npz",
        "--output": folder / "tokens.npz",
        "--report": folder / "report.json",
        "--devices": options.device,
        "--precision": precision,
        "--max-new-tokens": options.tokens,
    }
    command = ["troupe", "generate", str(folder / "model.onnx"), "--quiet"]
    words = [str(word) for flag in flags.items() for word in flag]
    subprocess.run(command + words, stdout=subprocess.DEVNULL, check=True)
    tokens = torch.from_numpy(np.load(folder / "tokens.npz")["tokens"]).to(prompts.device)
    return json.loads((folder / "report.json").read_text())["seconds"], tokens


def largest_shortfall(model: Llama, prompts: torch.Tensor, tokens: torch.Tensor) -> float:
    logits = model(torch.cat([prompts, tokens[:, :-1]], 1))[:, prompts.shape[1] - 1 :]
    return float((logits.amax(-1) - logits.gather(-1, tokens[..., None])[..., 0]).max())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cpu, with small sizes, tries the script itself")
    for name, default in {
        "layers": 16,
        "width": 1280,
        "vocabulary": 32000,
        "prompt": 128,
        "tokens": 256,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 32])
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    model, faults = Llama(options), []
    print("| precision | sequences | troupe's tokens/s | PyTorch's | ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        axes = {"input_ids": {0: "batch", 1: "sequence"}}
        example = (torch.zeros(2, 3, dtype=torch.int64),)
        torch.onnx.export(
            model, example, folder / "model.onnx", input_names=["input_ids"], dynamic_axes=axes, dynamo=False
        )
        model.to(options.device)
        for precision, peer in {"fp32": model, "bf16": copy.deepcopy(model).bfloat16()}.items():
            for count in options.sequences:
                prompts = torch.randint(options.vocabulary, (count, options.prompt), device=options.device)
                theirs = min(time_pytorch(peer, prompts, options) for _ in range(2))
                own, tokens = run_troupe(folder, prompts, precision, options)
                speeds = " | ".join(f"{tokens.numel() / seconds:,.0f}" for seconds in (own, theirs))
                print(f"| {precision} | {count} | {speeds} | {theirs / own:.2f}x |", flush=True)
                if (shortfall := largest_shortfall(model, prompts, tokens)) > TOLERANCES[precision]:
                    faults.append(
                        f"{precision}, {count} sequences: a token's logit is {shortfall:.3f} below the best"
                    )
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
