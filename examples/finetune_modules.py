"""Trains GPT-2, Llama and BERT modules of `transformers` and torchvision's ResNet-18 through troupe.Trainer,
under parameter groups and a scheduler, and compares with PyTorch's own loop. The weights are random.

pip install -r examples/requirements.txt .
python examples/finetune_modules.py
"""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers

import troupe
from command import Checks

STEPS = 10
Batch = dict[str, torch.Tensor]

SIZES = {"vocab_size": 2000, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # Without that, PyTorch's own losses in float32 soon stray 3e-4 from those in float64.
        self.resnet = torchvision.models.resnet18(num_classes=10, zero_init_residual=True)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.resnet(images), labels)


def text(step: int) -> Batch:
    ids = torch.randint(1, 200, (8, 48 + 16 * (step % 2)))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def images(_step: int) -> Batch:
    return {"images": torch.randn(8, 3, 64, 64), "labels": torch.randint(10, (8,))}


MODULES: dict[str, tuple[Callable[[], Any], Callable[[int], Batch]]] = {
    "GPT-2": (
        lambda: transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**SIZES, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        ),
        text,
    ),
    "Llama": (
        lambda: transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**SIZES, intermediate_size=768, num_key_value_heads=2)
        ),
        text,
    ),
    "BERT": (
        lambda: transformers.BertForMaskedLM(
            transformers.BertConfig(
                **SIZES, intermediate_size=1024, hidden_dropout_prob=0, attention_probs_dropout_prob=0
            )
        ),
        text,
    ),
    "ResNet-18": (Classifier, images),
}


def optimizer_of(module: Any) -> tuple[Any, Any]:
    groups = [
        {"params": [one for one in module.parameters() if one.dim() > 1], "weight_decay": 0.1},
        {"params": [one for one in module.parameters() if one.dim() <= 1], "weight_decay": 0, "lr": 1e-3},
    ]
    # Adam magnifies rounding, which decides on which side of 0 some ReLUs fall.
    optimizer = (
        torch.optim.SGD(groups, 2e-4, momentum=0.9)
        if isinstance(module, Classifier)
        else torch.optim.AdamW(groups, 3e-4)
    )
    return optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, 2, STEPS)


def pytorch_losses(module: Any, batches: list[Batch]) -> list[float]:
    (optimizer, scheduler), losses = optimizer_of(module), []
    for batch in batches:
        result = module(**batch)
        loss = getattr(result, "loss", result)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    checks = Checks()
    for name, (make_module, make_batch) in MODULES.items():
        torch.manual_seed(0)
        module, batches = make_module(), [make_batch(step) for step in range(STEPS)]
        expected = pytorch_losses(copy.deepcopy(module), batches)
        optimizer, scheduler = optimizer_of(module)
        with troupe.Trainer(module, optimizer, devices="cpu,cpu") as trainer:
            losses = trainer.fit(batches, scheduler=scheduler)
            error = max(abs(own - theirs) for own, theirs in zip(losses, expected, strict=True))
            checks.expect(error < 1e-4, f"{name}: the losses are within {error:.1e} of PyTorch's")

            # The library times each step itself, so the rest is at most what Python adds.
            started = time.perf_counter()
            trainer.fit(batches, scheduler=scheduler)
            added = (time.perf_counter() - started) / sum(trainer.report()["step_seconds"][STEPS:]) - 1
            checks.expect(added < 0.02, f"{name}: a step takes {added:.1%} longer than within the library")
            module.load_state_dict(trainer.state_dict())
    checks.exit()


if __name__ == "__main__":
    main()
