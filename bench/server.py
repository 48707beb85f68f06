"""Streams from `troupe serve` to 64 clients at once, a third of which hang up, beside `troupe generate` with
the same prompts. The clients share the server's cores.

pip install -r examples/requirements.txt '.[serve]'
python bench/server.py
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

import numpy as np

import check_decoders
import command
import exports
import published_models
from command import Checks

REPOSITORY = published_models.SMOL
CLIENTS, NEW_TOKENS = 64, 96
FLAGS = ["--devices", "cpu,cpu", "--max-context", "256", "--no-prefix-cache"]


async def ask(port: int, prompt: list[int], hangs_up: bool) -> None:
    body = json.dumps(
        {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}
    )
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    for _ in range(NEW_TOKENS // 2 if hangs_up else NEW_TOKENS + 2):
        if b"[DONE]" in await reader.readuntil(b"\n\n"):
            break
    writer.close()


async def ask_all(port: int, prompts: list[list[int]]) -> None:
    await asyncio.gather(*(ask(port, prompt, number % 3 == 2) for number, prompt in enumerate(prompts)))


def metric(port: int, name: str) -> float:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        return float(response.read().decode().partition(f"\ntroupe_{name} ")[2].split()[0])


def served_rate(port: int, prompts: list[list[int]]) -> float:
    before, started = metric(port, "generated_tokens_total"), time.perf_counter()
    asyncio.run(ask_all(port, prompts))
    return (metric(port, "generated_tokens_total") - before) / (time.perf_counter() - started)


def generated_rate(model: Path, prompts: list[list[int]]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        given, output = Path(scratch, "prompts.npz"), Path(scratch, "tokens.npz")
        check_decoders.save_prompts(given, prompts)
        report, _ = command.run(
            "generate", model, "--input", given, "--output", output, "--max-new-tokens", NEW_TOKENS, *FLAGS
        )
    return float(report["generated_tokens"] / report["seconds"])


def main() -> None:
    parser = exports.make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options, checks = parser.parse_args(), Checks()
    model = published_models.MODELS["smollm2-int4"].fetch(REPOSITORY, options.folder / "smollm2-int4")
    prompts = exports.token_rows(REPOSITORY, CLIENTS, 16).tolist()
    serve = [sys.executable, "-m", "troupe", "serve", str(model), "--port", "0", *FLAGS]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(
                int(found[1]) for line in server.stderr or () if (found := re.search(r":(\d+)/v1", line))
            )
            rates = np.array(
                [[served_rate(port, prompts), generated_rate(model, prompts)] for _ in range(options.rounds)]
            )
            ratios = rates[:, 0] / rates[:, 1]
            print("tokens/s: served {:.0f}, generated {:.0f}".format(*np.median(rates, axis=0)))
            checks.expect(
                np.median(ratios) >= 0.9,
                f"the server gives {np.median(ratios):.2f} of that ({min(ratios):.2f}-{max(ratios):.2f})",
            )
            checks.expect(metric(port, "cache_tokens_in_use") == 0, "no page is left in use")
        finally:
            server.terminate()
    checks.exit()


if __name__ == "__main__":
    main()
