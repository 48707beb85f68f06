"""Trainer(module, optimizer) against PyTorch's own loop."""

import copy
import pathlib

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional

import troupe
from models import pytorch_losses, shaken, small_llama

SHAPES = [(4, 9), (6, 5), (1, 12), (4, 9), (3, 7), (4, 9)]


def token_batches(labels_of):
    batches = []
    for rows, length in SHAPES:
        mask = (torch.arange(length) < torch.randint(3, length + 1, (rows, 1))).long()
        ids = torch.randint(1, 50, (rows, length)) * mask
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": labels_of(ids)})
    return batches


def next_tokens(ids):
    return ids.masked_fill(ids == 0, -100)


def grouped_adamw(module):
    matrices = [one for one in module.parameters() if one.dim() > 1]
    others = [one for one in module.parameters() if one.dim() <= 1]
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.3}, {"params": others, "weight_decay": 0, "lr": 0.03}],
        lr=0.01,
        eps=1e-5,
    )
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], total_steps=10)


def expect_pytorchs_training(module, batches, optimizer_of, devices, **options):
    reference = copy.deepcopy(module)
    expected = pytorch_losses(
        lambda batch: getattr(result := reference(**batch), "loss", result),
        batches,
        *optimizer_of(reference),
        **options,
    )
    optimizer, scheduler = optimizer_of(module)
    with troupe.Trainer(module, optimizer, devices=devices, **options) as trainer:
        assert trainer.fit(batches, scheduler=scheduler) == pytest.approx(expected, abs=1e-4)
        module.load_state_dict(trainer.state_dict())
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), atol=2e-4, rtol=1e-4)


def test_gpt2_with_its_tied_head():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    expect_pytorchs_training(
        shaken(transformers.GPT2LMHeadModel(config)),
        token_batches(next_tokens),
        grouped_adamw,
        "cpu,cpu",
        clip_norm=0.5,
    )


def test_bert_with_its_padding_row_and_a_frozen_table():
    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    module = shaken(transformers.BertForSequenceClassification(config))
    module.bert.embeddings.position_embeddings.requires_grad_(False)
    expect_pytorchs_training(module, token_batches(lambda ids: ids[:, 0] % 2), grouped_adamw, "cpu,cpu,cpu")


def test_a_llama_that_peft_has_wrapped():
    module = peft.get_peft_model(
        small_llama(num_hidden_layers=1),
        peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj"]),
    )
    expect_pytorchs_training(module, token_batches(next_tokens), grouped_adamw, "cpu,cpu")


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x, labels):
        return functional.cross_entropy(self.layers(x), labels)


def test_batch_statistics_and_nesterovs_momentum():
    def sgd(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=0.01)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)

    module = Classifier(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    )
    batches = [
        {"x": torch.randn(rows, 2, size, size), "labels": torch.randint(3, (rows,))} for rows, size in SHAPES
    ]
    expect_pytorchs_training(module, batches, sgd, "cpu,cpu")


def test_dropout_is_on_in_steps_alone_and_a_change_of_mode_is_refused():
    module = Classifier(nn.Linear(4, 64), nn.Dropout(0.5), nn.Linear(64, 3))
    batch = {"x": torch.randn(8, 4), "labels": torch.randint(3, (8,))}
    trainer = troupe.Trainer(module, torch.optim.SGD(module.parameters(), 0), devices="cpu")
    assert trainer.step(batch) != trainer.step(batch)
    assert "<iframe" in trainer._repr_html_()
    assert trainer.evaluate(batch).loss == pytest.approx(module.eval()(**batch).item(), abs=1e-6)
    with pytest.raises(troupe.Refusal, match=r"eval\(\)"):
        trainer.step(batch)


def test_a_module_that_gives_no_loss_takes_one_of_troupes():
    module, x, labels = nn.Linear(4, 3), torch.randn(8, 4), torch.randint(3, (8,))
    with pytest.raises(troupe.Refusal, match="must return its loss"):
        troupe.Trainer(module).step({"input": x})
    losses = troupe.Trainer(module, "sgd", lr=0.5, loss="cross-entropy", steps=3).fit(
        {"input": x, "labels": labels}
    )
    expected = pytorch_losses(
        lambda _: functional.cross_entropy(module(x), labels),
        range(3),
        torch.optim.SGD(module.parameters(), 0.5),
    )
    assert losses == pytest.approx(expected, abs=1e-5)


def stepped(parameters):
    optimizer = torch.optim.Adam(parameters)
    sum(one.sum() for one in optimizer.param_groups[0]["params"]).backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("optimizer_of", "reason"),
    [
        (torch.optim.RMSprop, "not torch.optim.rmsprop.RMSprop"),
        (lambda parameters: torch.optim.AdamW(parameters, amsgrad=True), "amsgrad=True"),
        (lambda _: torch.optim.SGD(nn.Linear(1, 1).parameters()), "not the module's"),
        (stepped, "has taken steps"),
    ],
)
def test_an_optimizer_that_cannot_be_followed_is_refused(optimizer_of, reason):
    module = nn.Linear(2, 2)
    with pytest.raises(troupe.Refusal, match=reason):
        troupe.Trainer(module, optimizer_of(module.parameters()))


def test_a_module_that_cannot_be_followed_is_refused_with_pytorchs_message():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x).sum() if x.sum() > 0 else x.sum()

    class Counting(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * self.calls.add_(1)).sum()

    with pytest.raises(troupe.Refusal, match=r"cannot export the module.*data-dependent"):
        troupe.Trainer(Branching(2, 2)).step({"x": torch.ones(2, 2)})
    counting = Counting(2, 2)
    counting.register_buffer("calls", torch.zeros(()))
    with pytest.raises(troupe.Refusal, match=r"changes its buffers \['calls'\]"):
        troupe.Trainer(counting).step({"x": torch.ones(2, 2)})


class Student(nn.Module):
    """`target` gives what the first layer should match."""

    def __init__(self, target):
        super().__init__()
        self.first, self.second, self.target = nn.Linear(4, 4), nn.Linear(4, 4), target

    def forward(self, x):
        return (self.first(x) - self.target(self, x)).square().mean()


def under_no_grad(module, x):
    with torch.no_grad():
        hidden = module.first(x).tanh() * 3
    return module.second(hidden)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1)
    backward = staticmethod(lambda _, gradient: -gradient)


def with_hook(module, x):
    (y := module.second(x)).register_hook(lambda gradient: -gradient)
    return y


@pytest.mark.parametrize(
    "target",
    [
        under_no_grad,
        lambda module, x: module.second(module.first(x).detach() * 3),
        lambda module, x: module.second(module.first(x).data * 3),
        lambda module, x: module.second(x).detach(),
    ],
)
def test_no_gradient_passes_where_pytorch_stops_it(target):
    batches = [{"x": torch.randn(6, 4)} for _ in range(4)]
    expect_pytorchs_training(
        Student(target),
        batches,
        lambda one: (torch.optim.AdamW(one.parameters(), 0.1, weight_decay=0.5), None),
        "cpu,cpu",
    )


@pytest.mark.parametrize(
    ("target", "reason"),
    [(lambda module, x: Reversal.apply(module.second(x)), "ReversalBackward"), (with_hook, "a hook")],
)
def test_a_gradient_of_the_modules_own_is_refused(target, reason):
    with pytest.raises(troupe.Refusal, match=reason):
        troupe.Trainer(Student(target)).step({"x": torch.ones(2, 4)})


def test_a_backward_hook_is_refused():
    module = Student(under_no_grad)
    module.second.weight.register_hook(lambda gradient: gradient * 0)
    with pytest.raises(troupe.Refusal, match=r"second\.weight has a backward hook"):
        troupe.Trainer(module).step({"x": torch.ones(2, 4)})


def test_attention_drops_out_in_steps():
    def attend(module, x):
        y = module.second(x).view(1, 1, -1, 4)
        return functional.scaled_dot_product_attention(y, y, y, dropout_p=0.5)

    trainer, batch = troupe.Trainer(Student(attend), "sgd", lr=0), {"x": torch.randn(8, 4)}
    assert trainer.step(batch) != trainer.step(batch)


def test_a_loader_that_fails_keeps_the_work_and_a_bad_path_costs_one_step():
    class Failing(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from ({"x": row} for row in torch.randn(6, 4))
            raise OSError("the disk has gone")

    loader = torch.utils.data.DataLoader(Failing(), batch_size=2)
    with troupe.Trainer(Student(under_no_grad)) as trainer, pytest.raises(troupe.Refusal, match="nowhere"):
        trainer.fit(loader, save="nowhere/a.safetensors")
    assert trainer.steps_done == 1
    pathlib.Path("a.safetensors").write_text("an earlier result")
    with troupe.Trainer(Student(under_no_grad)) as trainer, pytest.raises(OSError, match="has gone"):
        trainer.fit(loader, save="a.safetensors", eval_data=[{"x": torch.ones(2, 4)}] * 2)
    torch.testing.assert_close(
        safetensors.torch.load_file("a.stopped.safetensors"), dict(trainer.state_dict())
    )
    assert pathlib.Path("a.safetensors").read_text() == "an earlier result"
