"""A conversation in the terminal."""

import contextlib
import re
import secrets
import sys
from typing import Any

from troupe.errors import Refusal
from troupe.text import Message, TextStream
from troupe.text_models import LanguageModel

# A model's text must not drive the terminal.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def answer(model: LanguageModel, messages: list[Message], sampling: dict[str, Any]) -> None:
    """Prints it as it comes, and adds it to the messages, even if Ctrl-C cuts it short."""
    options = {"max_new_tokens": model.generator.max_context, "seed": secrets.randbits(63)} | sampling
    tokens = model.generator.stream(model.tokenizer.encode_chat(messages), **options)
    text, reply = TextStream(model.tokenizer), {"role": "assistant", "content": ""}
    messages.append(reply)

    def show(piece: str) -> None:
        reply["content"] += piece
        print(CONTROLS.sub("", piece) if sys.stdout.isatty() else piece, end="", flush=True)

    try:
        for token in tokens:
            show(text.add(token))
        show(text.finish())
    finally:
        tokens.future.cancel()
        print()
    if tokens.future.result().ending == "context":
        print("troupe: the context is full; --max-context makes it longer", file=sys.stderr)


def converse(model: LanguageModel, opening: list[Message], sampling: dict[str, Any]) -> None:
    if sys.stdin.isatty():
        import readline  # noqa: F401 (it gives `input` a history)

        print("Ctrl-C stops an answer, /clear starts anew, and Ctrl-D ends.", file=sys.stderr)
    messages = list(opening)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line == "/clear":
            messages = list(opening)
        elif line:
            messages.append({"role": "user", "content": line})
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    answer(model, messages, sampling)
            except Refusal as refusal:
                messages.pop()
                print(f"troupe: {refusal}; /clear starts anew", file=sys.stderr)
