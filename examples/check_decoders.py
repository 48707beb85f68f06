"""Exports small language models of common architectures with both of PyTorch's exporters and no cache,
generates from each on three devices, and compares with the greedy tokens of `transformers`. The weights are
random, so nothing is downloaded.

pip install -r examples/requirements.txt
python examples/check_decoders.py
"""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import command
import exports
from check_architectures import EXPORTERS, FirstOutput
from command import Checks

VOCABULARY = 96
POSITIONS = 80
PROMPT_LENGTHS = [1, 5, 19, 37]
NEW_TOKENS = 24

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": POSITIONS,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
EAGER = {"attn_implementation": "eager"}
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "batched_mm"}

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "gpt2": EAGER,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 9},
    "gpt_neox": {"intermediate_size": 48},
    "gptj": {"rotary_dim": 4},
    "gpt_bigcode": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "falcon": {},
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 11},
    "qwen3": LLAMA | {"head_dim": 16},
    "phi": LLAMA,
    "phi3": LLAMA,
    "gemma2": LLAMA | EAGER | {"head_dim": 8, "sliding_window": 6, "attn_logit_softcapping": 2.0},
    "gemma3_text": LLAMA | {"head_dim": 8, "sliding_window": 6},
    "mixtral": LLAMA | EXPERTS | {"num_local_experts": 4},
}


def make_model(name: str) -> Any:
    torch.manual_seed(0)
    settings = COMMON | ARCHITECTURES[name]
    choices = {key: settings.pop(key) for key in list(settings) if key.endswith("_implementation")}
    config = transformers.AutoConfig.for_model(name, use_cache=False, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, **choices).eval()
    with torch.no_grad():
        # With the usual small weights, a model repeats its last token whatever it attends to.
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model


def greedy_tokens(model: Any, prompt: list[int], count: int) -> list[int]:
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def save_prompts(path: Path, prompts: list[list[int]], **more: np.ndarray) -> None:
    longest = max(map(len, prompts))
    ids = np.array([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = np.array([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    np.savez(path, allow_pickle=False, input_ids=ids, attention_mask=mask, **more)


def save_answers(model: Any, folder: Path) -> None:
    random = np.random.default_rng(0)
    prompts = [random.integers(1, VOCABULARY, length).tolist() for length in PROMPT_LENGTHS]
    expected = np.array([greedy_tokens(model, prompt, NEW_TOKENS) for prompt in prompts])
    save_prompts(folder / "prompts.npz", prompts, expected=expected)


def export_plain(model: Any, exporter: str, path: Path) -> None:
    """With no cache, and with the batch and the length left open."""
    names = ["input_ids", "attention_mask"]
    ids = torch.randint(1, VOCABULARY, (2, 13))
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    options: dict[str, Any] = (
        {"dynamo": True, "verbose": False, "dynamic_shapes": ((free, free),)}
        if exporter == "dynamo"
        else {"dynamo": False, "dynamic_axes": {name: {0: "batch", 1: "sequence"} for name in names}}
    )
    module = FirstOutput(model, names).eval()
    torch.onnx.export(
        module, (ids, torch.ones_like(ids)), path, input_names=names, output_names=["logits"], **options
    )


def check(checks: Checks, model: Path, prompts: Path, devices: str = "cpu,cpu,cpu") -> None:
    """The file of prompts has the `expected` tokens too."""
    expected = command.load_arrays(prompts)["expected"]
    claim = f"{model.parent.name} on {devices}"
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "tokens.npz")
        flags = ["--max-new-tokens", expected.shape[1], "--devices", devices, "--quiet"]
        outcome = command.attempt("generate", model, "--input", prompts, "--output", output, *flags)
        if outcome.status != 0:
            checks.expect(False, f"{claim} ends with status {outcome.status}: {outcome.messages}")
            return
        same = int((command.load_arrays(output)["tokens"] == expected).sum())
    checks.expect(
        same == expected.size, f"{claim} gives {same} of the {expected.size} tokens of transformers"
    )


def check_small(checks: Checks, name: str, exporter: str, folder: Path) -> None:
    if not (folder / "prompts.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        model = make_model(name)
        export_plain(model, exporter, folder / "model.onnx")
        save_answers(model, folder)
    check(checks, folder / "model.onnx", folder / "prompts.npz")


def main() -> None:
    parser = exports.make_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=list(EXPORTERS))
    options = parser.parse_args()

    checks = Checks()
    for name, exporter in itertools.product(options.models, options.exporters):
        check_small(checks, name, exporter, options.folder / f"small-{name}-{exporter}")
    checks.exit()


if __name__ == "__main__":
    main()
