"""Finds the smallest memory caps at which training fits, with troupe's plan and with an even split by layers.

    pip install -r examples/requirements.txt
    python bench/capacity.py

Each job is then trained at troupe's smallest caps. Last, a 70-billion-parameter model whose weights do not
exist is planned for 64 GPUs. The models are made here, so nothing is downloaded.
"""

import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

from capacity_models import Decoder

import command
from command import MIB

ROWS, LENGTH = 8, 64


@dataclass(frozen=True)
class Job:
    name: str
    decoder: Decoder
    shares: tuple[int, ...]

    def devices(self, mebibytes: int) -> str:
        return ",".join(f"cpu@{share * mebibytes}MiB" for share in self.shares)

    def even_split(self) -> list[str]:
        """With all else left to troupe, recomputation and the smallest micro-batches included."""
        layers = self.decoder.layers // len(self.shares)
        return [f"--cut=layer{stage * layers}.norm1.square" for stage in range(1, len(self.shares))]


JOBS = [
    Job("caps of 3:1", Decoder(layers=8, width=256, hidden=688, heads=4, vocabulary=1000), (3, 1)),
    Job(
        "large embedding and head",
        Decoder(layers=16, width=192, hidden=512, heads=3, vocabulary=16000),
        (1,) * 4,
    ),
]


def smallest_unit(job: Job, arguments: list[object]) -> int:
    too_small, enough = 0, 256
    while enough - too_small > 1:
        middle = (too_small + enough) // 2
        outcome = command.attempt(
            "train", "--steps", 0, "--no-save", *arguments, "--devices", job.devices(middle)
        )
        if outcome.status == 0:
            enough = middle
        elif "does not fit" in outcome.messages:
            too_small = middle
        else:
            sys.exit(outcome.messages)
    return enough


def compare(job: Job, folder: Path, checks: command.Checks) -> None:
    model, data = job.decoder.save(folder), job.decoder.save_data(folder, ROWS, LENGTH)
    arguments: list[object] = [model, "--data", data]
    own = smallest_unit(job, arguments)
    even = smallest_unit(job, [*arguments, *job.even_split()])
    print(f"{job.name}:\n  troupe      {job.devices(own)}\n  even split  {job.devices(even)}")
    checks.expect(own < even, f"troupe needs {own / even:.0%} of the even split's caps")
    report, _ = command.run("train", *arguments, "--devices", job.devices(own), "--steps", 3, "--no-save")
    losses = report["losses"]
    within = all(device["peak_bytes"] <= device["capacity_bytes"] for device in report["devices"])
    checks.expect(
        within and losses[-1] < losses[0], f"it trains within them, from {losses[0]:.3f} to {losses[-1]:.3f}"
    )


def plan_large(folder: Path, checks: command.Checks) -> None:
    decoder = Decoder(layers=320, width=4096, hidden=12288, heads=32, vocabulary=32000)
    model = decoder.save(folder, with_weights=False)
    for cap in ("80GiB", "40GiB"):
        devices = ",".join(f"cuda:{ordinal}@{cap}" for ordinal in range(64))
        start = time.perf_counter()
        report, outcome = command.run(
            "plan", model, "--train", "--shape", "input_ids=512x1024", "--devices", devices
        )
        seconds = time.perf_counter() - start
        stages = report["stages"]
        nodes = sum(len(stage["nodes"]) for stage in stages)
        print(
            f"{decoder.parameter_count() / 1e9:.1f} billion parameters, {nodes} "
            f"nodes, 64 x {cap}: {report['schedule']}, {report['micro_batches']} micro-batches, "
            f"{sum(stage['recompute'] != 'none' for stage in stages)} of {len(stages)} stages recompute"
        )
        resident = outcome.resident_bytes_max / MIB
        checks.expect(seconds < 10 and resident < 1024, f"planned in {seconds:.1f} s and {resident:.0f} MiB")


def main() -> None:
    checks = command.Checks()
    with tempfile.TemporaryDirectory() as scratch:
        for job in JOBS:
            compare(job, Path(scratch), checks)
        plan_large(Path(scratch), checks)
    checks.exit()


if __name__ == "__main__":
    main()
