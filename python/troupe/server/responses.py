"""OpenAI's formats."""

import collections
import json
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from fastapi.responses import JSONResponse

from troupe.errors import Error
from troupe.server.choices import Choices, Piece
from troupe.text import Tokenizer

Json = dict[str, Any]

# JSON has no infinity, so OpenAI gives this for a token that cannot come.
LOG_PROBABILITY_MIN = -9999.0


def error_body(status: int, message: str, code: str | None = None) -> Json:
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
    return {
        "error": {
            "message": message,
            "type": kind if status < 500 else "server_error",
            "param": None,
            "code": code,
        }
    }


def error_response(status: int, message: str, code: str | None = None) -> JSONResponse:
    readable = message.encode(errors="backslashreplace").decode()
    return JSONResponse(
        error_body(status, readable, code), status, {"Retry-After": "1"} if status == 429 else None
    )


@dataclass
class CompletionFormat:
    tokenizer: Tokenizer
    has_logprobs: bool
    echoes: list[str]  # By choice, what is still to be put before its text.
    offsets: dict[int, int] = field(default_factory=lambda: collections.defaultdict(int))

    def header(self, _streams: bool) -> Json:
        return {"id": f"cmpl-{secrets.token_hex(12)}", "object": "text_completion"}

    def choice(self, piece: Piece, _streams: bool) -> Json:
        text, self.echoes[piece.index] = self.echoes[piece.index] + piece.text, ""
        return {"text": text, "logprobs": self.logprobs(piece) if self.has_logprobs else None}

    def logprobs(self, piece: Piece) -> Json:
        texts, offsets = [self.tokenizer.decode([token.id], True) for token in piece.tokens], []
        for text in texts:
            offsets.append(self.offsets[piece.index])
            self.offsets[piece.index] += len(text)
        likeliest = [
            {
                self.tokenizer.decode([other], True): max(value, LOG_PROBABILITY_MIN)
                for other, value in reversed(token.alternatives)
            }
            for token in piece.tokens
        ]
        values = [token.log_probability for token in piece.tokens]
        return {"tokens": texts, "token_logprobs": values, "top_logprobs": likeliest, "text_offset": offsets}


@dataclass
class ChatFormat:
    tokenizer: Tokenizer
    has_logprobs: bool
    begun: set[int] = field(default_factory=set)

    def header(self, streams: bool) -> Json:
        return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": "chat.completion" + ".chunk" * streams}

    def choice(self, piece: Piece, streams: bool) -> Json:
        message = ({} if piece.index in self.begun else {"role": "assistant"}) | {"content": piece.text}
        self.begun.add(piece.index)
        return {
            "delta" if streams else "message": message,
            "logprobs": self.logprobs(piece) if self.has_logprobs else None,
        }

    def logprobs(self, piece: Piece) -> Json:
        def entry(token: int, value: float) -> Json:
            text = self.tokenizer.decode([token], True)
            is_whole = "\N{REPLACEMENT CHARACTER}" not in text
            return {
                "token": text,
                "logprob": max(value, LOG_PROBABILITY_MIN),
                "bytes": list(text.encode()) if is_whole else None,
            }

        content = [
            entry(token.id, token.log_probability)
            | {"top_logprobs": [entry(*other) for other in token.alternatives]}
            for token in piece.tokens
        ]
        return {"content": content}


class Reply:
    def __init__(
        self, model: str, choices: Choices, form: CompletionFormat | ChatFormat, streams: bool
    ) -> None:
        self.choices, self.form, self.streams = choices, form, streams
        self.header = form.header(streams) | {"created": int(time.time()), "model": model}

    def choice(self, piece: Piece) -> Json:
        return {"index": piece.index, "finish_reason": piece.finish_reason} | self.form.choice(
            piece, self.streams
        )

    async def whole(self) -> Json:
        pieces = await self.choices.whole()
        return self.header | {
            "choices": [self.choice(piece) for piece in pieces],
            "usage": self.choices.usage(),
        }

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        def event(body: Json) -> str:
            return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"

        try:
            async for pieces in self.choices.pieces():
                yield "".join(event(self.header | {"choices": [self.choice(piece)]}) for piece in pieces)
            if with_usage:
                yield event(self.header | {"choices": [], "usage": self.choices.usage()})
        except Error as error:
            yield event(error_body(500, str(error)))
        yield "data: [DONE]\n\n"
