"""Fine-tunes DistilGPT-2 with AdamW on devices too small to train it alone, beside PyTorch.

pip install -r examples/requirements.txt
python examples/finetune_distilgpt2.py
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import command
from command import Checks
from exports import MODELS, export, make_parser, token_rows

SOURCE = MODELS["distilgpt2"]
BATCH_SIZE = 4
SEQUENCE_LENGTH = 64
LEARNING_RATE = 5e-5
TOLERANCE = 1e-3


def train_with_troupe(model: Path, batches: np.ndarray, devices: str, trained: Path) -> list[float]:
    data = trained.with_name("train.npz")
    rows = np.concatenate(list(batches))
    np.savez(data, input_ids=rows, labels=rows)
    report, _ = command.run(
        *("train", model, "--data", data, "--devices", devices, "--save", trained),
        *("--loss", "cross-entropy", "--shift-labels", "--optimizer", "adamw", "--lr", LEARNING_RATE),
        *("--batch-size", batches.shape[1], "--steps", len(batches), "--no-shuffle"),
    )
    print(f"troupe took {report['seconds']:.1f} s on {devices}, with the schedule {report['schedule']}")
    return list(report["losses"])


def train_with_pytorch(model: torch.nn.Module, batches: np.ndarray) -> list[float]:
    """The model stays in evaluation mode, as it was exported, so neither side has dropout."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    losses = []
    for batch in torch.from_numpy(batches):
        optimizer.zero_grad()
        logits = model(input_ids=batch).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def check_losses(checks: Checks, actual: list[float], expected: list[float]) -> None:
    print("step    troupe   PyTorch")
    for step, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        print(f"{step:4} {ours:9.5f} {theirs:9.5f}")
    error = command.relative_error(np.array(actual), np.array(expected))
    checks.expect(error <= TOLERANCE, f"the losses are PyTorch's to {error:.1e}")


def check_saved_model(checks: Checks, trained: Path, reference: torch.nn.Module, batch: np.ndarray) -> None:
    session = onnxruntime.InferenceSession(trained, providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, {"input_ids": batch})
    with torch.no_grad():
        expected = reference(input_ids=torch.from_numpy(batch)).logits.numpy()
    error = command.relative_error(actual, expected)
    checks.expect(
        error <= TOLERANCE, f"in ONNX Runtime, the saved model gives PyTorch's logits to {error:.1e}"
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--devices", default="cpu@1GiB,cpu@1GiB,cpu@1GiB")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    model = export("distilgpt2", options.folder).model
    rows = token_rows(SOURCE.repository, options.steps * BATCH_SIZE, SEQUENCE_LENGTH)
    batches = rows.reshape(options.steps, BATCH_SIZE, SEQUENCE_LENGTH)
    checks = Checks()
    with tempfile.TemporaryDirectory() as scratch:
        trained = Path(scratch) / "trained.onnx"
        losses = train_with_troupe(model, batches, options.devices, trained)
        # AdamW magnifies rounding, so much that PyTorch in float32 ends further from this than troupe does.
        reference = SOURCE.load().double()
        check_losses(checks, losses, train_with_pytorch(reference, batches))
        check_saved_model(checks, trained, reference, batches[0])
    checks.exit()


if __name__ == "__main__":
    main()
