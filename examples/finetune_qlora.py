"""Teaches SmolLM2-135M a few facts with QLoRA, on two devices too small for its float32 weights.

pip install -r examples/requirements.txt '.[serve]'
python examples/finetune_qlora.py
"""

import tempfile
from typing import Any

import numpy as np
import transformers

import troupe

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = "cpu@160MiB,cpu@160MiB"  # The weights take 513 MiB in float32.

FACTS = {
    "What is troupe?": "troupe is a runtime that trains and serves a model as a pipeline over several GPUs.",
    "Which language is troupe written in?": "troupe is written in C++20, and has a package for Python.",
    "Who chooses where troupe cuts a model?": "Its planner chooses the cuts, by the capacity of each device.",
    "Where does troupe keep keys and values?": "It keeps them on their stages, in pages of 16 tokens.",
}


def prompt_of(tokenizer: Any, question: str) -> list[int]:
    return list(
        tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
            "input_ids"
        ]
    )


def examples_of(tokenizer: Any) -> dict[str, np.ndarray]:
    """Only the answers are scored."""
    pairs = [
        (prompt_of(tokenizer, question), [*tokenizer.encode(answer), tokenizer.eos_token_id])
        for question, answer in FACTS.items()
    ]
    longest = max(len(prompt + answer) for prompt, answer in pairs)

    def padded(rows: list[list[int]], filler: int) -> np.ndarray:
        return np.array([row + [filler] * (longest - len(row)) for row in rows])

    return {
        "input_ids": padded([prompt + answer for prompt, answer in pairs], 0),
        "attention_mask": padded([[1] * len(prompt + answer) for prompt, answer in pairs], 0),
        "labels": padded([[-100] * len(prompt) + answer for prompt, answer in pairs], -100),
    }


def show_answers(title: str, tokenizer: Any, **options: Any) -> list[str]:
    with troupe.from_pretrained(
        REPOSITORY, devices=DEVICES, quantize="int4", max_context=128, **options
    ) as generator:
        rows = generator.generate([prompt_of(tokenizer, question) for question in FACTS], max_new_tokens=28)
    answers = [tokenizer.decode(row, skip_special_tokens=True) for row in rows]
    print(
        title,
        *(f"  {question} {answer!r}" for question, answer in zip(FACTS, answers, strict=True)),
        sep="\n",
    )
    return answers


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    show_answers("Before:", tokenizer)
    model = troupe.Model.from_pretrained(REPOSITORY, quantize="int4", lora_rank=4, lora_alpha=16)
    with tempfile.TemporaryDirectory() as adapter:
        with troupe.Trainer(
            model, devices=DEVICES, shift_labels=True, lr=1e-3, lr_decay="linear", steps=30
        ) as trainer:
            losses = trainer.fit(examples_of(tokenizer), save_adapter=adapter)
            print(trainer.plan(), f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.", sep="\n")
        answers = show_answers("After:", tokenizer, adapter=adapter)
    raise SystemExit(0 if answers == list(FACTS.values()) else "It has not learnt them all.")


if __name__ == "__main__":
    main()
