"""Generates from SmolLM2-135M in int4, beside ONNX Runtime GenAI and llama.cpp at their best settings.

pip install -r examples/requirements.txt gguf
pip install --no-binary llama-cpp-python llama-cpp-python  # Builds llama.cpp for this processor.
python bench/generation.py
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

import numpy as np
import onnxruntime
import torch
import transformers

import check_decoders
import command
import exports
import published_models
from peers import generators
from peers.generators import Prompts

CORES = len(os.sched_getaffinity(0))
REPOSITORY = published_models.SMOL
PARTS = ["speed", "context", "divergence", "memory"]

# A peer, and its settings.
Peer = tuple[str, tuple[bool, ...]]


@dataclass(frozen=True)
class Workload:
    name: str
    prompt_lengths: list[int]
    new_tokens: int
    devices: str

    @property
    def tokens(self) -> int:
        """Those that its speed is counted in."""
        return len(self.prompt_lengths) * self.new_tokens if self.new_tokens > 1 else sum(self.prompt_lengths)


MIXED_LENGTHS = [16 * (1 + 7 * row % 16) for row in range(16)]
WORKLOADS = [
    Workload("one sequence", [8], 256, "cpu"),
    Workload("16 sequences", MIXED_LENGTHS, 128, "cpu,cpu"),
    Workload("a prompt of 512", [512], 1, "cpu"),
]


def prompts_of(lengths: list[int]) -> Prompts:
    rows = exports.token_rows(REPOSITORY, len(lengths), max(lengths))
    return [row[:length].tolist() for row, length in zip(rows, lengths, strict=True)]


def generate(
    model: Path, prompts: Prompts, count: int, devices: str
) -> tuple[dict[str, Any], command.Outcome]:
    with tempfile.TemporaryDirectory() as scratch:
        given, output = Path(scratch, "prompts.npz"), Path(scratch, "tokens.npz")
        check_decoders.save_prompts(given, prompts)
        flags = ["--max-new-tokens", count, "--devices", devices]
        return command.run("generate", model, "--input", given, "--output", output, *flags)


def time_peer_here(model: Path, peer: Peer, prompts: Prompts, count: int) -> float:
    name, settings = peer
    if name == "llama.cpp":
        timer = generators.llama(model.with_suffix(".gguf"), CORES, *settings)
    else:
        timer = generators.genai(model.parent, CORES, *settings)
    timer([prompts[0][:32]], 4)
    return timer(prompts, count)


def time_peer(model: Path, peer: Peer, prompts: Prompts, count: int) -> float:
    """In a process of its own, so that its threads do not spin while another is timed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(time_peer_here, model, peer, prompts, count).result()


def best_peers(model: Path, prompts: Prompts, count: int) -> list[Peer]:
    choices = [False, True] if len(prompts) > 1 else [False]
    candidates: list[list[Peer]] = [
        [("ONNX Runtime GenAI", (together,)) for together in choices],
        [("llama.cpp", (flash, unified)) for flash in (False, True) for unified in choices],
    ]
    return [
        min(peers, key=lambda peer: time_peer(model, peer, prompts, count)) if len(peers) > 1 else peers[0]
        for peers in candidates
    ]


def bytes_per_second() -> float:
    """What all the cores read from memory together, at best."""
    parts = [np.ones(1 << 26, np.int32) for _ in range(CORES)]
    seconds = []
    with ThreadPoolExecutor(CORES) as threads:
        for _ in range(10):
            start = time.perf_counter()
            list(threads.map(np.max, parts))
            seconds.append(time.perf_counter() - start)
    return sum(part.nbytes for part in parts) / min(seconds)


def cache_bytes_per_token() -> int:
    config = transformers.AutoConfig.from_pretrained(REPOSITORY)
    return int(config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 4)


def compare_speed(model: Path, rounds: int) -> None:
    if not model.with_suffix(".gguf").exists():
        generators.write_gguf(REPOSITORY, model.with_suffix(".gguf"))
    for work in WORKLOADS:
        prompts = prompts_of(work.prompt_lengths)
        peers = best_peers(model, prompts, work.new_tokens)
        reports, theirs = [], []
        for _ in range(rounds):
            reports.append(generate(model, prompts, work.new_tokens, work.devices)[0])
            theirs.append([time_peer(model, peer, prompts, work.new_tokens) for peer in peers])
        own = np.array([report["seconds"] for report in reports])
        ratios = np.min(theirs, axis=1) / own
        speeds = zip(
            ["troupe", *peers], work.tokens / np.median([own, *np.transpose(theirs)], axis=1), strict=True
        )
        print(
            f"{work.name}: {np.median(ratios):.2f} times the faster peer "
            f"({min(ratios):.2f}-{max(ratios):.2f})"
        )
        print("  tokens/s:", ", ".join(f"{name} {speed:.0f}" for name, speed in speeds), flush=True)
        if work is WORKLOADS[0]:
            context = work.prompt_lengths[0] + work.new_tokens / 2
            read = (reports[0]["stages"][0]["weight_bytes"] + context * cache_bytes_per_token()) * work.tokens
            peak = bytes_per_second()
            print(
                f"  it reads {read / np.median(own) / peak:.0%} of the {peak / 1e9:.1f} GB/s that the "
                "memory gives"
            )


def compare_contexts(model: Path, rounds: int) -> None:
    short, long, count = 8, 2000, 128

    def token_seconds(length: int) -> float:
        report, _ = generate(model, prompts_of([length]), count, "cpu")
        return float(report["seconds"] - report["first_token_seconds"][0]) / (count - 1)

    near, far = np.median([[token_seconds(short), token_seconds(long)] for _ in range(rounds)], axis=0)
    added = (long - short) * cache_bytes_per_token()
    print(f"a token takes {1e3 * near:.1f} ms after {short} others, and {1e3 * far:.1f} ms after {long}")
    print(f"  reading the {added / 1e6:.0f} MB between them takes {1e3 * added / bytes_per_second():.1f} ms")


def compare_divergence(model: Path) -> None:
    tokens = exports.token_rows(REPOSITORY, 8, 256)
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    with torch.no_grad():
        exact = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype="float32")
        expected = exact(torch.from_numpy(tokens)).logits.log_softmax(-1)

    def divergence(logits: np.ndarray) -> float:
        return float((expected.exp() * (expected - torch.from_numpy(logits).log_softmax(-1))).sum(-1).mean())

    with tempfile.TemporaryDirectory() as scratch:
        given, output = Path(scratch, "inputs.npz"), Path(scratch, "outputs.npz")
        np.savez(given, allow_pickle=False, **feed)
        command.run("run", model, "--input", given, "--output", output, "--outputs", "logits")
        own = divergence(command.load_arrays(output)["logits"])
    session = onnxruntime.InferenceSession(model)
    empty = np.zeros((len(tokens), exact.config.num_key_value_heads, 0, exact.config.head_dim), np.float32)
    theirs = divergence(
        session.run(["logits"], {one.name: feed.get(one.name, empty) for one in session.get_inputs()})[0]
    )
    print(f"KL divergence from float32: {own:.4f}, and ONNX Runtime's {theirs:.4f}: {own / theirs - 1:+.1%}")


def compare_memory(folder: Path) -> None:
    """On a small model, beside which a leak would show."""
    model = folder / "small-llama.onnx"
    check_decoders.export_plain(check_decoders.make_model("llama"), "torchscript", model)
    random = np.random.default_rng(0)
    for count in (1000, 10_000):
        lengths = random.integers(1, 60, count)
        prompts = [random.integers(1, check_decoders.VOCABULARY, length).tolist() for length in lengths]
        _, outcome = generate(model, prompts, 20, "cpu,cpu")
        print(f"{count} requests: {outcome.resident_bytes_max / command.MIB:.1f} MiB resident at most")


def main() -> None:
    parser = exports.make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model = published_models.MODELS["smollm2-int4"].fetch(REPOSITORY, options.folder / "smollm2-int4")
    if "speed" in options.parts:
        compare_speed(model, options.rounds)
    if "context" in options.parts:
        compare_contexts(model, options.rounds)
    if "divergence" in options.parts:
        compare_divergence(model)
    if "memory" in options.parts:
        compare_memory(options.folder)


if __name__ == "__main__":
    main()
