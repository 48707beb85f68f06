"""The training jobs, in PyTorch, and their exports."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn
from torch.nn import functional

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 8, 256, 4, 256, 128
PROBE_CLASSES = 1000
LEARNING_RATE = 1e-3


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.tokens(tokens) + self.positions(torch.arange(LENGTH, device=tokens.device))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.split = nn.Linear(WIDTH, 3 * WIDTH)
        self.join = nn.Linear(WIDTH, WIDTH)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.split(self.norm(x)).split(WIDTH, dim=-1)
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.join(mixed.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


def gpt_layers() -> list[nn.Module]:
    first, *middle, last = (Layer() for _ in range(LAYERS))
    head = nn.Linear(WIDTH, VOCABULARY, bias=False)
    layers = [nn.Sequential(Embedding(), first), *middle, nn.Sequential(last, nn.LayerNorm(WIDTH), head)]
    # The exporter would merge equal weights into one, as all the norms' are at first.
    with torch.no_grad():
        for weight in nn.ModuleList(layers).parameters():
            weight += 1e-3 * torch.randn_like(weight)
    return layers


def gpt_data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of Python's language reference."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split()).encode()
    tokens = np.frombuffer(text, np.uint8, rows * (LENGTH + 1)).reshape(rows, -1).astype(np.int64)
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


def gpt_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tiny_data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.random.default_rng(0).standard_normal((rows, 8), dtype=np.float32)
    return inputs, np.tanh(inputs)


def wide_data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.random.default_rng(0).standard_normal((rows, 1024), dtype=np.float32)
    return inputs, np.tanh(inputs)


def probe_data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    inputs, _ = wide_data(rows)
    return inputs, inputs[:, :PROBE_CLASSES].argmax(axis=1)


@dataclass(frozen=True)
class Job:
    name: str
    make_layers: Callable[[], list[nn.Module]]
    make_data: Callable[[int], tuple[np.ndarray, np.ndarray]]
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    rows: int
    micro_batches: int
    steps: int

    def layers(self) -> list[nn.Module]:
        """With the same weights in every process."""
        torch.manual_seed(0)
        return self.make_layers()

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        return self.make_data(self.rows * self.steps)

    def export(self, folder: Path) -> tuple[Path, Path]:
        """The model and its data, which are made unless an earlier run has."""
        model, data = folder / self.name / "model.onnx", folder / self.name / "data.npz"
        if not data.exists():
            inputs, labels = self.data()
            model.parent.mkdir(parents=True, exist_ok=True)
            torch.onnx.export(
                nn.Sequential(*self.layers()).eval(),
                (torch.from_numpy(inputs[:2]),),
                model,
                input_names=["inputs"],
                output_names=["outputs"],
                dynamic_shapes=[{0: torch.export.Dim("batch")}],
                verbose=False,
            )
            np.savez(data, inputs=inputs, labels=labels)
        return model, data


GPT = Job("gpt-6m", gpt_layers, gpt_data, gpt_loss, rows=16, micro_batches=8, steps=10)
TINY = Job(
    "two-layers",
    lambda: [nn.Linear(8, 8), nn.Linear(8, 8)],
    tiny_data,
    functional.mse_loss,
    rows=256,
    micro_batches=256,
    steps=20,
)

# One product, which no cut can divide.
SHALLOW = Job(
    "one-layer",
    lambda: [nn.Linear(1024, 1024)],
    wide_data,
    functional.mse_loss,
    rows=4096,
    micro_batches=8,
    steps=10,
)
# A classifier on frozen features, in the sizes of ViT-L and ImageNet.
PROBE = replace(
    SHALLOW,
    name="linear-probe",
    make_layers=lambda: [nn.Linear(1024, PROBE_CLASSES)],
    make_data=probe_data,
    loss=functional.cross_entropy,
)
JOBS = {job.name: job for job in (GPT, TINY, SHALLOW, PROBE)}

# Each weight of a matrix is in three products. Causal attention needs half of its six.
GPT_OPERATIONS_PER_TOKEN = 6 * (12 * LAYERS * WIDTH + VOCABULARY) * WIDTH + 6 * LAYERS * LENGTH * WIDTH
