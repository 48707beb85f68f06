"""Serves single sentences of 5 to 256 tokens from 8 threads, beside ONNX Runtime at its best setting.

pip install -r examples/requirements.txt
python bench/lengths.py [--replicas N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

import huggingface_hub
import numpy as np
import onnxruntime

import command

SENTENCES = 1000
CALLERS = 8
ROUNDS = 3
CORES = len(os.sched_getaffinity(0))


def time_peer(model: str, ids: np.ndarray, lengths: np.ndarray, threads: int) -> tuple[float, float]:
    """The seconds, and the sum of each output's first number."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)

    def answer(row: int) -> float:
        tokens = ids[row : row + 1, : lengths[row]]
        feed = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
        }
        return float(session.run(None, feed)[0].flat[0])

    answer(0)
    with ThreadPoolExecutor(CALLERS) as callers:
        start = time.perf_counter()
        total = sum(callers.map(answer, range(len(lengths))))
        return time.perf_counter() - start, total


def time_troupe(model: str, ids: np.ndarray, lengths: np.ndarray, replicas: int) -> list[np.ndarray]:
    """The lines of lengths_bench."""
    with tempfile.TemporaryDirectory() as scratch:
        sentences = Path(scratch, "sentences.npz")
        np.savez(sentences, input_ids=ids, lengths=lengths)
        program = command.PROGRAM.parent / "bench/lengths_bench"
        arguments = [program, model, sentences, ",".join(["cpu"] * CORES), 1, CALLERS, replicas]
        done = subprocess.run([str(one) for one in arguments], check=True, stdout=subprocess.PIPE, text=True)
    return [np.array(line.split(), float) for line in done.stdout.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=1, help="of troupe's pipeline, which share the cores")
    replicas = parser.parse_args().replicas
    model = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    random = np.random.default_rng(0)
    ids, lengths = random.integers(1000, 30000, (SENTENCES, 256)), random.integers(5, 257, SENTENCES)
    best_threads = min({1, CORES}, key=lambda threads: time_peer(model, ids, lengths[:200], threads))

    ratios, latencies = [], []
    for _ in range(ROUNDS):
        peer_seconds, expected = time_peer(model, ids, lengths, best_threads)
        (seconds, total), beside_new, beside_known = time_troupe(model, ids, lengths, replicas)
        if not np.isclose(total, expected, rtol=1e-4):
            sys.exit(f"the answers differ: they add up to {total}, and ONNX Runtime's to {expected}")
        print(f"requests/s: troupe {SENTENCES / seconds:.1f}, ONNX Runtime {SENTENCES / peer_seconds:.1f}")
        ratios.append(peer_seconds / seconds)
        latencies.append((beside_new, beside_known))
    print(f"from a cold start, {np.median(ratios):.2f} times ({min(ratios):.2f}-{max(ratios):.2f})")
    new, known = (1000 * np.percentile(np.concatenate(rounds), 99) for rounds in zip(*latencies, strict=True))
    print(f"99th percentile of a known length: {known:.1f} ms beside other known ones, ", end="")
    print(f"and {new:.1f} ms beside new ones, {new / known - 1:+.0%}")


if __name__ == "__main__":
    main()
