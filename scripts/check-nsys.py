#!/usr/bin/env python3
"""Records a training run with Nsight Systems, and checks its export against the schedule.

It needs no GPU: conda-forge's nsight-compute package holds an nsys that runs anywhere.
"""

import argparse
import csv
import re
import sqlite3
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MICRO_BATCHES = "4"
FIRST_STEP, LAST_STEP = 1, 2

RANGES = """
    SELECT coalesce(range.text, registered.value), thread.text FROM NVTX_EVENTS AS range
    LEFT JOIN StringIds AS registered ON registered.id = range.textId
    LEFT JOIN NVTX_EVENTS AS thread ON thread.eventType = 39 AND thread.globalTid = range.globalTid
    WHERE range.eventType IN (59, 60) AND range.end IS NOT NULL AND range.domainId =
        (SELECT domainId FROM NVTX_EVENTS WHERE eventType = 75 AND text = 'troupe')
    ORDER BY range.start
"""  # The event types are: 39 a thread's name, 59 and 60 ranges, 75 a domain.


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def as_run(row: list[str]) -> list[str]:
    """A stage that has any W runs each B as an I and a W."""
    split = {cell.partition("W")[0] for cell in row if "W" in cell}
    actions = []
    for cell in filter(None, row):
        stage, whole, batch = cell.partition("B")
        actions += [f"{stage}I{batch}", f"{stage}W{batch}"] if whole and stage in split else [cell]
    return actions


def check(export: Path, schedule: Path, devices: list[str]) -> list[str]:
    """Gives the differences."""
    with closing(sqlite3.connect(export)) as database:
        ranges = database.execute(RANGES).fetchall()
    found = defaultdict(list)
    for name, thread in ranges:
        if re.fullmatch(r"\d+[FIWB]\d+", name):
            found[thread].append(name)
    steps = [f"step {step}" for step in range(FIRST_STEP, LAST_STEP + 1)]
    faults = []
    if (seen := [name for name, _ in ranges if name.startswith("step ")]) != steps:
        faults.append(f"the steps are {seen}, not {steps}")
    for rank, row in enumerate(csv.reader(schedule.read_text().splitlines())):
        device = devices[rank].partition("@")[0]
        thread = f"cpu {rank} compute" if device == "cpu" else device
        expected, actions = as_run(row) * len(steps), found.pop(thread, [])
        if actions == expected:
            print(f"{thread}: {len(actions)} actions, each once and in order")
        else:
            faults.append(f"{thread} ran {actions}, not {expected}")
    return faults + [f"{thread} should not have run {actions}" for thread, actions in found.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nsys", default="nsys")
    parser.add_argument("--troupe", default=ROOT / "build/release/troupe")
    parser.add_argument("--devices", default="cpu,cpu")
    parser.add_argument("--schedule", default="zb-v")
    flags = parser.parse_args()
    devices = flags.devices.split(",")
    fixtures = ROOT / "tests/cli/data"
    with tempfile.TemporaryDirectory() as name:
        schedule, profile = Path(name, "schedule.csv"), Path(name, "profile")
        size = ["--ranks", str(len(devices)), "--micro-batches", MICRO_BATCHES]
        run(flags.troupe, "schedule", flags.schedule, *size, "--export", schedule)
        record = ["profile", "--trace=nvtx", "--sample=none", "--cpuctxsw=none", "--export=sqlite"]
        train = [flags.troupe, "train", fixtures / "image.onnx", "--data", fixtures / "image.npz"]
        layout = ["--devices", flags.devices, "--schedule", schedule, "--quiet", "--no-save"]
        window = ["--steps", str(LAST_STEP + 2), "--capture", f"{FIRST_STEP}:{LAST_STEP}"]
        run(flags.nsys, *record, "--output", profile, *train, *layout, *window)
        if faults := check(profile.with_suffix(".sqlite"), schedule, devices):
            sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
