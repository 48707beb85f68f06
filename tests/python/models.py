"""Small models, and PyTorch's own answers."""

import warnings

import torch
import transformers

HOSTS = ["cpu", "cpu,cpu", "cpu,cpu,cpu"]


def shaken(module, spread=0.2):
    """With the usual small weights, most mistakes would not show."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += spread * torch.randn_like(parameter)
    return module


def small_llama(**settings):
    torch.manual_seed(1)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    return shaken(transformers.LlamaForCausalLM(transformers.LlamaConfig(**(sizes | heads | settings))))


def traced(module, path, **example):
    """By the older exporter, which is quick."""
    axes = {name: dict(enumerate(["rows", "length"][: value.dim()])) for name, value in example.items()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=["y"],
            dynamic_axes=axes,
            dynamo=False,
        )
    return path


def pytorch_losses(loss_of, batches, optimizer, scheduler=None, clip_norm=None):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(batch)
        loss.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(
                [one for group in optimizer.param_groups for one in group["params"]], clip_norm
            )
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def greedy_tokens(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]
