"""Between text and tokens, by a model's own tokenizer and chat template."""

import pathlib
import re
import secrets
import threading
from collections.abc import Sequence
from typing import Any

import jinja2
import transformers

from troupe.errors import Refusal

Message = dict[str, str]


class Tokenizer:
    """Any thread may call it."""

    def __init__(self, folder: pathlib.Path) -> None:
        if not any(
            (folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json")
        ):
            raise Refusal(f"{folder} has no tokenizer")
        try:
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise Refusal(f"cannot load the tokenizer of {folder}: {error}") from error
        self.lock = threading.Lock()  # Each encoding sets the tokenizer's options.
        self.special = {
            token.content: number
            for number, token in self.tokenizer.added_tokens_decoder.items()
            if token.special
        }
        self.special_pattern = re.compile(
            "(" + ("|".join(map(re.escape, sorted(self.special, key=len, reverse=True))) or "(?!)") + ")"
        )

    def encode(self, text: str, **options: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Refusal(f"the text is not valid Unicode: {error.reason}") from error
        with self.lock:
            return list(self.tokenizer(text, verbose=False, **options)["input_ids"])

    def decode(self, tokens: Sequence[int], with_special: bool = False) -> str:
        return str(
            self.tokenizer.decode(
                tokens, skip_special_tokens=not with_special, clean_up_tokenization_spaces=False
            )
        )

    def encode_chat(self, messages: list[Message]) -> list[int]:
        """A special token's text within a message stays text, so that no message can pose as another."""
        if self.tokenizer.chat_template is None:
            raise Refusal("the model has no chat template, so it can only complete text")
        mark = secrets.token_hex(8)

        def defused(text: str) -> str:
            return self.special_pattern.sub(lambda found: found[0][:1] + mark + found[0][1:], text)

        try:
            marked = [{key: defused(value) for key, value in message.items()} for message in messages]
            text = self.tokenizer.apply_chat_template(marked, tokenize=False, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise Refusal(f"the model's chat template refuses the messages: {error}") from error
        if mark not in text:
            return self.encode(text, add_special_tokens=False)
        tokens: list[int] = []
        for place, part in enumerate(self.special_pattern.split(text)):
            plain = part.replace(mark, "")
            tokens += (
                [self.special[part]]
                if place % 2
                else self.encode(plain, add_special_tokens=False, split_special_tokens=True)
            )
        return tokens


class TextStream:
    """Turns tokens into text. It holds back half a character, and what may begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), before: Sequence[int] = ()) -> None:
        self.tokenizer, self.stops = tokenizer, [stop for stop in stops if stop]
        self.is_stopped = False
        self.held = ""
        # A token's text can depend on the one before, so those that were read last are decoded again.
        self.window = list(before[-4:])
        self.read_count = len(self.window)

    def add(self, token: int) -> str:
        self.window.append(token)
        return self.release(is_last=False)

    def finish(self) -> str:
        return "" if self.is_stopped else self.release(is_last=True)

    def release(self, is_last: bool) -> str:
        known, text = (
            self.tokenizer.decode(self.window[: self.read_count]),
            self.tokenizer.decode(self.window),
        )
        if len(text) > len(known) and (is_last or not text.endswith("\N{REPLACEMENT CHARACTER}")):
            self.held += text[len(known) :]
            self.window = self.window[self.read_count :]
            self.read_count = len(self.window)
        found = [place for stop in self.stops if (place := self.held.find(stop)) >= 0]
        self.is_stopped = bool(found)
        begun = (
            place
            for place in range(len(self.held))
            if any(stop.startswith(self.held[place:]) for stop in self.stops)
        )
        end = min(found) if found else len(self.held) if is_last else next(begun, len(self.held))
        released, self.held = self.held[:end], self.held[end:]
        return released
