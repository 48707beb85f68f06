"""Fine-tunes a BERT classifier on padded rows, with and without --trim, beside PyTorch.

pip install -r examples/requirements.txt
python examples/finetune_trimmed.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import command
from command import Arrays, Checks
from exports import make_parser, token_rows, write_onnx
from finetune_distilgpt2 import check_losses

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
ROWS, BATCH_SIZE, PADDED_LENGTH = 160, 8, 128
LEARNING_RATE = 2e-5


def classifier() -> torch.nn.Module:
    """In evaluation mode, so that neither side has dropout. The new head is seeded."""
    torch.manual_seed(0)
    model: torch.nn.Module = transformers.AutoModelForSequenceClassification.from_pretrained(REPOSITORY)
    return model.eval()


def padded_rows() -> Arrays:
    """Mostly short, as real sentences are. The label says whether a row is longer than most."""
    lengths = np.random.default_rng(0).lognormal(3, 0.6, ROWS).clip(4, PADDED_LENGTH).astype(np.int64)
    mask = (np.arange(PADDED_LENGTH) < lengths[:, None]).astype(np.int64)
    tokens = token_rows(REPOSITORY, ROWS, PADDED_LENGTH) * mask
    return {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": (lengths > np.median(lengths)).astype(np.int64),
    }


def train_with_pytorch(batches: list[Arrays]) -> list[float]:
    model = classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(**{name: torch.from_numpy(array) for name, array in batch.items()}).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--devices", default="cpu,cpu")
    options = parser.parse_args()

    data = padded_rows()
    model = options.folder / "classifier/model.onnx"
    model.parent.mkdir(parents=True, exist_ok=True)
    write_onnx(
        classifier(), {name: data[name] for name in ("input_ids", "attention_mask")}, ("logits",), model
    )
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(Path(scratch, "rows.npz"), allow_pickle=False, **data)
        flags = [
            *("train", model, "--data", Path(scratch, "rows.npz"), "--devices", options.devices, "--no-save"),
            *("--optimizer", "adamw", "--lr", LEARNING_RATE, "--batch-size", BATCH_SIZE, "--no-shuffle"),
        ]
        padded, _ = command.run(*flags)
        trimmed, _ = command.run(*flags, "--trim", "attention_mask")

    checks = Checks()
    batches = command.split_rows(data, BATCH_SIZE)
    check_losses(checks, trimmed["losses"], train_with_pytorch(batches))
    kept = sum(len(batch["labels"]) * batch["attention_mask"].sum(axis=1).max() for batch in batches)
    print(f"--trim keeps {kept / data['input_ids'].size:.0%} of the tokens")
    share = trimmed["seconds"] / padded["seconds"]
    print(f"it takes {trimmed['seconds']:.1f} s, {share:.0%} of the time without")
    checks.exit()


if __name__ == "__main__":
    main()
