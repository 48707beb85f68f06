"""Generates from GPT-2 and SmolLM2, each exported with and without a cache, on one to three devices, and
compares with the greedy tokens of `transformers`.

python examples/generate_pretrained.py
"""

from pathlib import Path

import numpy as np
import transformers

import exports
import published_models
from check_decoders import NEW_TOKENS, PROMPT_LENGTHS, check, export_plain, greedy_tokens, save_prompts
from command import Checks


def check_pretrained(checks: Checks, name: str, folder: Path) -> None:
    source = published_models.MODELS[name]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source.repository, dtype="float32", use_cache=False
    )
    plain = folder / f"{name}-without-cache" / "model.onnx"
    if not plain.exists():
        plain.parent.mkdir(parents=True, exist_ok=True)
        export_plain(model, "dynamo", plain)
    rows = exports.token_rows(source.repository, len(PROMPT_LENGTHS), max(PROMPT_LENGTHS))
    prompts = [row[:length].tolist() for row, length in zip(rows, PROMPT_LENGTHS, strict=True)]
    expected = np.array([greedy_tokens(model, prompt, NEW_TOKENS) for prompt in prompts])
    save_prompts(plain.with_name("prompts.npz"), prompts, expected=expected)
    for path in (plain, source.fetch(source.repository, folder / name)):
        for count in (1, 2, 3):
            check(checks, path, plain.with_name("prompts.npz"), ",".join(["cpu"] * count))


def main() -> None:
    options = exports.make_parser(__doc__).parse_args()
    checks = Checks()
    for name in ("gpt2-cache", "smollm2"):
        check_pretrained(checks, name, options.folder)
    checks.exit()


if __name__ == "__main__":
    main()
