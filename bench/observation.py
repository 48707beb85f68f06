"""Measures what NVTX, with no profiler attached, and --trace add to a training step.

Usage: observation.py TROUPE train MODEL --data DATA --steps 30 [more flags]
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 21
WARM_UP_STEPS = 2


def step_seconds(command: list[str], report: Path) -> float:
    flags = ["--quiet", "--no-save", "--report", str(report)]
    subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
    return float(statistics.median(json.loads(report.read_text())["step_seconds"][WARM_UP_STEPS:]))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        switches = {
            "NVTX off": ["--nvtx", "off"],
            "NVTX": [],
            "--trace": ["--trace", f"{folder}/trace.json"],
        }
        # The settings take turns, so that a change in the machine's load falls on all alike.
        rounds = [
            {
                name: step_seconds(sys.argv[1:] + flags, Path(folder, "report.json"))
                for name, flags in switches.items()
            }
            for _ in range(ROUNDS)
        ]
    # Other load only ever adds time, so each setting's best round counts.
    best = {name: min(one[name] for one in rounds) for name in switches}
    for name, seconds in best.items():
        print(f"{name:9} {seconds * 1e3:9.3f} ms  {seconds / best['NVTX off'] - 1:+.1%}")


if __name__ == "__main__":
    main()
