"""Exports pretrained Hugging Face models to ONNX, each with a batch of inputs.

python examples/exports.py gpt2 bert
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from command import ROOT, Arrays


def token_rows(repository: str, rows: int, length: int) -> np.ndarray:
    """Real text that every Python has with it: the language reference."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return np.array(tokens[: rows * length], dtype=np.int64).reshape(rows, length)


def decoder_inputs(repository: str) -> Arrays:
    return {"input_ids": token_rows(repository, rows=32, length=128)}


def encoder_inputs(repository: str) -> Arrays:
    """Pairs of segments, padded to 128 tokens from differing lengths."""
    positions = np.arange(128)
    lengths = np.linspace(24, 128, num=16, dtype=np.int64)[:, None]
    mask = (positions < lengths).astype(np.int64)
    return {
        "input_ids": token_rows(repository, rows=16, length=128) * mask,
        "attention_mask": mask,
        "token_type_ids": (positions >= lengths // 2) * mask,
    }


def image_inputs(_repository: str) -> Arrays:
    return {"pixel_values": np.random.default_rng(0).standard_normal((32, 3, 224, 224), dtype=np.float32)}


@dataclass(frozen=True)
class Pretrained:
    repository: str
    loader: str
    make_inputs: Callable[[str], Arrays]
    outputs: tuple[str, ...] = ("logits",)

    def load(self) -> torch.nn.Module:
        model = getattr(transformers, self.loader).from_pretrained(self.repository)
        model.config.use_cache = False  # Or a decoder also returns its keys and values.
        return model.eval()


MODELS = {
    "gpt2": Pretrained("openai-community/gpt2", "AutoModelForCausalLM", decoder_inputs),
    "distilgpt2": Pretrained("distilbert/distilgpt2", "AutoModelForCausalLM", decoder_inputs),
    "bert": Pretrained(
        "google-bert/bert-base-uncased", "AutoModel", encoder_inputs, ("last_hidden_state", "pooler_output")
    ),
    "resnet50": Pretrained("microsoft/resnet-50", "AutoModelForImageClassification", image_inputs),
}


@dataclass(frozen=True)
class Export:
    model: Path
    inputs: Path


def write_onnx(model: torch.nn.Module, inputs: Arrays, outputs: tuple[str, ...], path: Path) -> None:
    """Leaves the batch open, and the sequence length too if there is one."""
    batch, sequence = torch.export.Dim("batch"), torch.export.Dim("sequence", max=512)
    torch.onnx.export(
        model,
        f=path,
        kwargs={name: torch.from_numpy(array[:2]) for name, array in inputs.items()},
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes={
            name: {0: batch, 1: sequence} if array.ndim == 2 else {0: batch} for name, array in inputs.items()
        },
        external_data=True,
        verbose=False,
    )


def export(name: str, folder: Path) -> Export:
    """Exports a model into a subfolder, unless an earlier run has."""
    files = Export(model=folder / name / "model.onnx", inputs=folder / name / "inputs.npz")
    # The inputs are written last, so they mark a finished export.
    if not files.inputs.exists():
        source = MODELS[name]
        inputs = source.make_inputs(source.repository)
        files.model.parent.mkdir(parents=True, exist_ok=True)
        write_onnx(source.load(), inputs, source.outputs, files.model)
        np.savez(files.inputs, allow_pickle=False, **inputs)
    return files


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """The flags that every script has."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=ROOT / "build/exports", help="where exports are kept")
    return parser


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    options = parser.parse_args()
    for name in options.models:
        print(export(name, options.folder).model)


if __name__ == "__main__":
    main()
