"""Runs the `troupe` program from Python, and keeps score of what is checked about it."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = Path(os.environ.get("TROUPE", ROOT / "build/release/troupe"))
MIB = 1 << 20
REFUSED = 2


@dataclass(frozen=True)
class Outcome:
    status: int
    messages: str
    resident_bytes_max: int


def attempt(*arguments: object) -> Outcome:
    """Runs troupe, whatever comes of it."""
    if not PROGRAM.exists():
        sys.exit(f"{PROGRAM} is missing: run scripts/test to build it, or set TROUPE to its path")
    # A child of Python inherits Python's peak memory as its own, so GNU time stands between them.
    with tempfile.NamedTemporaryFile("r") as usage:
        command = ["time", "--quiet", "--format=%M", f"--output={usage.name}", PROGRAM, *arguments]
        done = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False)
        return Outcome(done.returncode, done.stderr.strip(), int(usage.read()) * 1024)


def idle_resident_bytes() -> int:
    """Of a troupe that has started, and waits for its list of devices.

    The peak of one that merely exits would be too high: NVIDIA's libraries touch much memory as they end.
    """
    with tempfile.TemporaryDirectory() as scratch:
        pipe = Path(scratch, "devices")
        os.mkfifo(pipe)
        command = [str(PROGRAM), "devices", f"--devices-file={pipe}"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process, pipe.open("w"):
            status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024


def run(*arguments: object) -> tuple[dict[str, Any], Outcome]:
    """Runs troupe and returns its report. A failure ends the script."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.json"
        outcome = attempt(*arguments, "--report", report)
        if outcome.status != 0:
            sys.exit(f"troupe ended with status {outcome.status}:\n{outcome.messages}")
        return json.loads(report.read_text()), outcome


def load_arrays(path: Path) -> Arrays:
    with np.load(path) as archive:
        return dict(archive)


def split_rows(arrays: Arrays, rows: int) -> list[Arrays]:
    total = len(next(iter(arrays.values())))
    return [
        {name: array[first : first + rows] for name, array in arrays.items()}
        for first in range(0, total, rows)
    ]


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, as a share of the largest expected value. A NaN anywhere gives NaN."""
    if actual.shape != expected.shape:
        sys.exit(f"expected the shape {expected.shape}, got {actual.shape}")
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


class Checks:
    """Prints each check as it is made, so that one failure does not hide the others."""

    def __init__(self) -> None:
        self.failures = 0

    def expect(self, holds: bool, claim: str) -> None:
        print(f"{'ok    ' if holds else 'FAILED'} {claim}", flush=True)
        self.failures += not holds

    def exit(self) -> None:
        sys.exit(1 if self.failures else 0)
