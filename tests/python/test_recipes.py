"""The options of training, against PyTorch."""

import copy
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional

import troupe
from models import HOSTS, pytorch_losses, shaken, traced

STEPS = 20


@pytest.fixture
def net():
    """It gives [rows, 5, 5], so the classes could be on either axis."""
    module = shaken(
        nn.Sequential(
            nn.Linear(6, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 5)
        )
    )
    traced(module, "net.onnx", x=torch.ones(2, 5, 6))
    return module


def batches_with(labels):
    return [{"x": torch.randn(6, 5, 6), "labels": labels()} for _ in range(STEPS)]


def classes():
    return torch.randint(5, (6, 5)).masked_fill(torch.rand(6, 5) < 0.2, -100)


def cross_entropy(y, labels, **options):
    return functional.cross_entropy(y.transpose(1, 2), labels, **options)


def grouped(net):
    def group(names, **numbers):
        return {"params": [one for name, one in net.named_parameters() if name in names.split()], **numbers}

    own = {"lr": 0.03, "betas": (0.5, 0.9)}
    groups = [
        group("0.weight 3.weight"),
        group("0.bias 1.weight 1.bias 3.bias", weight_decay=0),
        group("5.weight", **own),
        group("5.bias", weight_decay=0, **own),
    ]
    optimizer = torch.optim.AdamW(groups, 0.01, (0.8, 0.95), 1e-4, 0.5)
    return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 3, STEPS)


GROUPED = {
    "lr": 0.01,
    "betas": (0.8, 0.95),
    "eps": 1e-4,
    "weight_decay": 0.5,
    "no_decay": ["*.bias", "LayerNormalization"],
    "group": {"params": "5", "lr": 0.03, "betas": (0.5, 0.9)},
    "warmup_steps": 3,
    "lr_decay": "linear",
    "steps": STEPS,
}


def adamw(net):
    return [torch.optim.AdamW(net.parameters(), 0.01)]


RECIPES = {
    "groups": (GROUPED, classes, cross_entropy, grouped),
    "adam": (
        {"optimizer": "adam", "lr": 0.01, "weight_decay": 0.1},
        classes,
        cross_entropy,
        lambda net: [torch.optim.Adam(net.parameters(), 0.01, weight_decay=0.1)],
    ),
    "bce": (
        {"loss": "bce", "lr": 0.01},
        lambda: torch.rand(6, 5, 5).round(),
        functional.binary_cross_entropy_with_logits,
        adamw,
    ),
    "smoothing": (
        {"label_smoothing": 0.2, "lr": 0.01},
        classes,
        lambda y, labels: cross_entropy(y, labels, label_smoothing=0.2),
        adamw,
    ),
    "class axis": ({"class_axis": 1, "lr": 0.01}, classes, functional.cross_entropy, adamw),
}


@pytest.mark.parametrize("devices", HOSTS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_gives_pytorchs_losses(net, recipe, devices):
    options, labels, loss, optimizer_of = RECIPES[recipe]
    batches, trainer = batches_with(labels), troupe.Trainer("net.onnx", devices=devices, **options)
    expected = pytorch_losses(
        lambda batch: loss(net(batch["x"]), batch["labels"]), batches, *optimizer_of(net)
    )
    assert [trainer.step(batch) for batch in batches] == pytest.approx(expected, abs=1e-4)


def test_the_program_takes_a_recipe_and_a_resumed_job_keeps_it(net):
    batches = batches_with(classes)
    np.savez("data.npz", **{name: torch.cat([batch[name] for batch in batches]) for name in ("x", "labels")})
    expected = pytorch_losses(
        lambda batch: cross_entropy(net(batch["x"]), batch["labels"], label_smoothing=0.1),
        batches,
        *grouped(net),
    )
    recipe = (
        "--lr 0.01 --betas 0.8,0.95 --eps 1e-4 --weight-decay 0.5 --no-decay *.bias --no-decay "
        "LayerNormalization "
        "--group 5:lr=0.03:betas=0.5,0.9 --warmup-steps 3 --lr-decay linear --label-smoothing 0.1 "
        "--batch-size 6 --no-shuffle"
    )
    job = [
        sys.executable,
        "-m",
        "troupe",
        "train",
        "net.onnx",
        "--data",
        "data.npz",
        "--report",
        "report.json",
        "--checkpoint",
        "kept",
    ]
    subprocess.run([*job, *recipe.split(), "--checkpoint-every", "10"], check=True)
    assert json.loads(Path("report.json").read_text())["losses"] == pytest.approx(expected, abs=1e-4)
    Path("kept/000002-step-20").rename("aside")
    subprocess.run([*job, "--resume"], check=True)
    assert json.loads(Path("report.json").read_text())["losses"] == pytest.approx(expected[10:], abs=1e-4)


def test_binary_cross_entropy_learns_from_logits_of_zero():
    module, batch = nn.Linear(3, 2), {"x": torch.randn(4, 3), "labels": torch.randint(2, (4, 2))}
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    trainer = troupe.Trainer(traced(module, "zero.onnx", x=batch["x"]), "sgd", lr=1, loss="bce")
    loss = functional.binary_cross_entropy_with_logits
    expected = pytorch_losses(
        lambda _: loss(module(batch["x"]), batch["labels"].float()),
        range(2),
        torch.optim.SGD(module.parameters(), 1),
    )
    assert [trainer.step(batch), trainer.step(batch)] == pytest.approx(expected, abs=1e-6)
    assert trainer.evaluate(batch).accuracy == pytest.approx(
        ((module(batch["x"]) > 0) == batch["labels"]).float().mean().item()
    )


def test_evaluation_has_accuracy_and_perplexity_and_the_best_checkpoint_is_kept(net):
    data, held_out = batches_with(classes)[:2]
    options = {"lr": 0.05, "batch_size": 6, "checkpoint": "kept", "devices": "cpu,cpu", "micro_batches": 2}
    with troupe.Trainer("net.onnx", epochs=8, keep_best=True, **options) as trainer:
        trainer.fit(data, eval_data=held_out)
        scores = trainer.report()["evaluations"]
    best = min(scores, key=lambda score: score["loss"])
    assert best is not scores[-1]

    resumed = troupe.Trainer("net.onnx", epochs=9, keep_best=True, resume=True, **options)
    with resumed, pytest.raises(troupe.Refusal, match="judged by other"):
        resumed.fit(data, eval_data=data)

    trainer = troupe.Trainer("net.onnx", checkpoint="kept/best", resume=True, example=data)
    assert trainer.steps_done == best["step"]
    trainer.save("best.safetensors")
    net.load_state_dict(safetensors.torch.load_file("best.safetensors"))
    y, labels = net(held_out["x"]), held_out["labels"]
    assert best["perplexity"] == pytest.approx(cross_entropy(y, labels).exp().item(), rel=1e-5)
    assert best["accuracy"] == pytest.approx((y.argmax(-1) == labels)[labels >= 0].float().mean().item())


def test_float16_follows_pytorchs_gradient_scaler_and_resumes(net):
    batches = batches_with(lambda: 0.3 * torch.randn(6, 5, 5))
    for step in (0, 7):
        batches[step]["labels"] *= 1e4
    optimizer, scaler, expected = torch.optim.AdamW(net.parameters(), 0.01), torch.amp.GradScaler("cpu"), []
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = functional.mse_loss(net(batch["x"]), batch["labels"])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        expected.append(loss.item())

    def train(part, **options):
        with troupe.Trainer(
            "net.onnx", lr=0.01, precision="fp16", clip_norm=1, micro_batches=1, **options
        ) as trainer:
            return [trainer.step(batch) for batch in part], trainer.report()["skipped_steps"]

    losses, skipped = train(batches, devices="cpu,cpu")
    assert (skipped, scaler.get_scale()) == (2, 65536 / 4)
    assert losses == pytest.approx(expected, rel=2e-3)
    assert (
        train(batches[:1], checkpoint="kept")[0] + train(batches[1:], checkpoint="kept", resume=True)[0]
        == losses
    )


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.middle, self.head = nn.Embedding(4000, 8), nn.Linear(8, 8), nn.Linear(8, 4000)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.middle(self.table(tokens)).tanh())


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        ("cpu", {}),
        ("cpu,cpu", {"schedule": "zb-h1"}),
        ("cpu,cpu", {"freeze": "table.weight", "recompute": "all"}),
    ],
)
def test_logits_go_in_chunks_and_never_exist_whole(devices, options):
    module, tokens = Language(), torch.randint(4000, (4, 1001))
    trainer = troupe.Trainer(
        traced(module, "language.onnx", tokens=tokens),
        lr=0.01,
        labels="tokens",
        shift_labels=True,
        devices=devices,
        micro_batches=2,
        **options,
    )
    module.table.requires_grad_("freeze" not in options)

    def loss_of(_):
        return functional.cross_entropy(module(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    expected = pytorch_losses(loss_of, range(3), torch.optim.AdamW(module.parameters(), 0.01))
    assert [trainer.step({"tokens": tokens}) for _ in range(3)] == pytest.approx(expected, abs=1e-4)
    assert trainer.evaluate({"tokens": tokens}).perplexity == pytest.approx(loss_of(0).exp().item(), rel=1e-4)
    assert max(stage.device_peak for stage in trainer.statistics()) < 0.4 * (2 * 1001 * 4000 * 4)

    trainer.save("trained.safetensors")
    saved = safetensors.torch.load_file("trained.safetensors")
    assert ("head.weight" in saved) == ("freeze" not in options)
    torch.testing.assert_close(saved, {name: module.state_dict()[name] for name in saved}, atol=2e-3, rtol=0)


def test_a_weight_that_the_exporter_has_folded_is_refused_before_any_step():
    module = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2))
    trainer = troupe.Trainer(
        traced(copy.deepcopy(shaken(module)).eval(), "folded.onnx", x=torch.ones(2, 2, 3))
    )
    with pytest.raises(troupe.Refusal, match="does not say what"):
        trainer.fit({"x": torch.randn(2, 2, 3), "labels": torch.randn(2, 2, 3)}, save="folded.safetensors")
    assert trainer.steps_done == 0


def test_ctrl_c_stops_a_job_and_keeps_its_work(net, capsys):
    trainer = troupe.Trainer("net.onnx", steps=10**9)

    def interrupt_once_it_runs():
        while "loss" not in capsys.readouterr().err:
            threading.Event().wait(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_once_it_runs, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(batches_with(classes)[0], save="so far.onnx", progress=True)
    assert np.array_equal(troupe.Model("so far.onnx").weight("0.bias"), trainer.state_dict()["0.bias"])
