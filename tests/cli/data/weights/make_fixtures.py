"""Exports small modules with equal and shared weights, and records how PyTorch trains them. Run it here."""

import copy
import json
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

WIDTH = 4
EXPORTS = {
    "script": {"dynamo": False},
    "listed": {"dynamo": False, "keep_initializers_as_inputs": True},
    "export": {"dynamo": True},
    "unoptimized": {"dynamo": True, "optimize": False},
    "stripped": {"dynamo": True},
}


class Block(nn.Module):
    """Has a fresh norm, and an adapter and a gate that start at zero."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.base = nn.Linear(WIDTH, WIDTH)
        self.down = nn.Linear(WIDTH, 2, bias=False)
        self.up = nn.Linear(2, WIDTH, bias=False)
        self.gate = nn.Parameter(torch.tensor(0.5))
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return x + self.gate * (self.base(self.norm(x)) + self.up(self.down(x))).tanh()


class Clones(nn.Module):
    """Standardises its input, adds sines, and calls one of two cloned blocks twice."""

    def __init__(self):
        super().__init__()
        angles = torch.arange(3.0)[:, None] / torch.tensor([1.0, 3.0])
        self.register_buffer("sines", torch.cat([angles.sin(), angles.cos()], 1))
        self.register_buffer("mean", torch.rand(WIDTH))
        self.register_buffer("deviation", torch.rand(WIDTH) + 0.5)
        self.first = Block()
        self.second = copy.deepcopy(self.first)

    def forward(self, x):
        return self.first(self.second(self.first((x - self.mean) / self.deviation + self.sines)))


class Language(nn.Module):
    """Ties its head to its embedding."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(6, WIDTH)
        self.body = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 6, bias=False)
        self.head.weight = self.words.weight

    def forward(self, x):
        return self.head(self.body(self.words(x)).tanh())


class Stated(nn.Module):
    """Has what only the newer exporter records: a padding row, and buffers in the roles of weights."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(6, WIDTH, padding_idx=2)
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.gains = nn.ParameterList(torch.ones(WIDTH) for _ in range(2))
        self.register_buffer("projection", torch.randn(WIDTH, WIDTH))
        self.register_buffer("ones", torch.ones(WIDTH))
        for layer in self.layers[::2]:
            nn.init.zeros_(layer.bias)

    def forward(self, x):
        hidden = self.words(x).sum(1) * self.gains[0] @ self.projection
        return self.layers(hidden * self.ones) * self.gains[1]


class Penalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.layer(x) + self.layer.bias.square().sum()


class Exponent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.log_scale = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return self.layer(x) * self.log_scale.exp()


class Parallel(nn.Module):
    """Has two fresh norms of one input, of which the newer exporter's optimizer keeps one."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.left(x).tanh() + self.right(x).sigmoid()


class Neutral(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.layer(x) * self.scale


class Chunks(nn.Module):
    """Splits its parameters, as PyTorch's cross-attention does."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(2 * WIDTH, WIDTH))
        self.offset = nn.Parameter(torch.zeros(2 * WIDTH))

    def forward(self, x):
        parts = zip(self.matrix.split([WIDTH, WIDTH]), self.offset.split([WIDTH, WIDTH]), strict=True)
        value, gate = (functional.linear(x, matrix, offset) for matrix, offset in parts)
        return value * gate.sigmoid()


class Recurrent(nn.Module):
    """Calls an LSTM twice, whose weights the exporter rearranges for each call."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.cell = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.second(self.cell(self.cell(self.first(x))[0])[0])


def shared_chunks():
    first, second = Chunks(), Chunks()
    second.matrix, second.offset = first.matrix, first.offset
    return nn.Sequential(first, second)


def twins(shared):
    """The TorchScript exporter writes the same graph whether they are one weight or two."""
    torch.manual_seed(1)
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight if shared else copy.deepcopy(first.weight)
    return nn.Sequential(first, nn.Tanh(), second)


def export(module, x, name, how):
    path, options = f"{name}.{how}.onnx", dict(EXPORTS[how])
    if options["dynamo"]:
        options.update(dynamic_shapes=({0: "batch"},), external_data=False, verbose=False)
    else:
        options.update(dynamic_axes={"x": {0: "batch"}})
    torch.onnx.export(copy.deepcopy(module), (x,), path, input_names=["x"], output_names=["y"], **options)
    model = onnx.load(path)
    kept = {"namespace"} if how == "stripped" else {"namespace", "pkg.torch.onnx.fx_node"}
    for node in model.graph.node:
        entries = [entry for entry in node.metadata_props if entry.key in kept]
        node.ClearField("metadata_props")
        node.metadata_props.extend(entries)
    if how == "stripped":
        model.graph.ClearField("metadata_props")
        model.graph.ClearField("value_info")
    onnx.save(model, path)


def record(name, module, x, exports):
    """Eight AdamW steps, with a new optimizer after the fourth, where the outputs for inference are taken."""
    for how in exports:
        export(module, x, name, how)
    labels, losses = torch.randn_like(copy.deepcopy(module)(x)), []
    for part in range(2):
        optimizer = torch.optim.AdamW(module.parameters(), lr=0.02)
        for _ in range(4):
            optimizer.zero_grad()
            loss = functional.mse_loss(module(x), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if part == 0:
            np.savez(f"{name}.npz", x=x, labels=labels, trained=copy.deepcopy(module).eval()(x).detach())
    return {name: losses}


if __name__ == "__main__":
    torch.manual_seed(0)
    tokens, features = torch.randint(6, (6, 3)), torch.randn(6, 3, WIDTH)
    normalised = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH)).train()
    chunks = Chunks()
    answers = (
        record("clones", Clones().eval(), features, ["script", "listed", "export", "unoptimized"])
        | record("language", Language().eval(), tokens, ["script", "export", "unoptimized", "stripped"])
        | record("stated", Stated().eval(), tokens, ["export", "unoptimized"])
        | record("exponent", Exponent().eval(), features, ["export", "unoptimized"])
        | record("normalised", normalised, features[:, 0], ["export", "unoptimized"])
        | record("shared", twins(True).eval(), features, ["script", "export", "stripped"])
        | record("copied", twins(False).eval(), features, ["script", "export", "stripped"])
        | record("parallel", Parallel().eval(), features, ["export", "unoptimized"])
        | record("neutral", Neutral().eval(), features, ["script", "export"])
        | record("chunks", nn.Sequential(chunks, copy.deepcopy(chunks)).eval(), features, ["export"])
        | record("recurrent", Recurrent().eval(), features, ["script"])
        | record("shared_chunks", shared_chunks().eval(), features, ["export"])
        | record("penalised", Penalised().eval(), features, ["script", "unoptimized"])
    )
    Path("answers.json").write_text(json.dumps(answers, indent=1) + "\n")
