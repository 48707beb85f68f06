"""Compares the step time that troupe predicts from a profile with the one that it then measures.

    pip install -r examples/requirements.txt
    python bench/prediction.py

Each device needs a core of its own, so run it on an idle machine. Each round takes a fresh profile,
and the median round counts.
"""

import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

from capacity_models import Decoder

import command

DECODER = Decoder(layers=8, width=384, hidden=1024, heads=6, vocabulary=4000)
ROWS, LENGTH = 8, 128
DEVICES = ["--devices", "cpu,cpu", "--threads", "1"]
TOLERANCE = 0.15
ROUNDS = 3

TRAINING = [
    "",
    "--schedule 1f1b --micro-batches 4",
    "--schedule gpipe --micro-batches 2",
    "--schedule zb-v --micro-batches 8",
    "--schedule 1f1b --micro-batches 8 --recompute all",
    "--schedule 1f1b --micro-batches 8 --cut layer2.norm1.square",
]


def profile_flags(model: Path, *flags: object) -> list[object]:
    profile = model.with_name("profile.json")
    outcome = command.attempt("profile", model, *flags, *DEVICES, "--save-profile", profile)
    if outcome.status != 0:
        sys.exit(outcome.messages)
    return [model, *DEVICES, "--profile", profile]


def measure_training(folder: Path) -> dict[str, tuple[float, float]]:
    """The predicted and the measured seconds of each case."""
    data = DECODER.save_data(folder, ROWS, LENGTH)
    common = profile_flags(DECODER.save(folder), "--train", "--data", data)
    cases = {}
    for flags in TRAINING:
        report, _ = command.run("train", *common, "--data", data, "--steps", 6, "--no-save", *flags.split())
        cases[f"train {flags}"] = (
            report["predicted_step_seconds"],
            statistics.median(report["step_seconds"][1:]),
        )
    return cases


def measure_inference(folder: Path) -> tuple[float, float]:
    """A prediction leaves out writing the outputs, so this model has few."""
    decoder = replace(DECODER, vocabulary=256)
    common = profile_flags(decoder.save(folder), "--input", decoder.save_data(folder, ROWS, LENGTH))
    data = decoder.save_data(folder, 8 * ROWS, LENGTH)
    report, _ = command.run("run", *common, "--input", data, "--output", folder / "logits.npy")
    return report["predicted_step_seconds"], report["seconds"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rounds = [
            measure_training(Path(scratch)) | {"run": measure_inference(Path(scratch))} for _ in range(ROUNDS)
        ]
    checks = command.Checks()
    for case in rounds[0]:
        errors = [predicted / measured - 1 for predicted, measured in (cases[case] for cases in rounds)]
        error = statistics.median(errors)
        checks.expect(
            abs(error) <= TOLERANCE, f"{error:+.0%} ({min(errors):+.0%} to {max(errors):+.0%}): {case}"
        )
    checks.exit()


if __name__ == "__main__":
    main()
