"""The sequences of one request, as pieces of text."""

import asyncio
import functools
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from troupe.jobs import Future
from troupe.results import Generation, Token
from troupe.server.requests import Sampling
from troupe.text import TextStream
from troupe.text_models import LanguageModel


@dataclass
class Piece:
    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None


class Choices:
    """It submits them all or none. Each prompt has `n` of them."""

    def __init__(
        self,
        model: LanguageModel,
        body: Sampling,
        prompts: list[list[int]],
        count: int,
        alternatives: int,
        continues: bool,
    ) -> None:
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        seed = secrets.randbits(64) if body.seed is None else body.seed
        options: dict[str, Any] = {
            "max_new_tokens": count,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "top_k": max(body.top_k, 0),
            "repetition_penalty": body.repetition_penalty,
            "alternatives": alternatives,
            "stop_token": [] if body.ignore_eos else model.generator.stop_tokens,
        }
        self.stop_tokens = set(options["stop_token"])
        self.prompt_tokens = sum(map(len, prompts))
        self.completion_tokens = self.cached_tokens = 0
        self.copies = body.n
        self.texts: list[TextStream] = []
        self.futures: list[Future[Generation]] = []
        self.events = asyncio.Queue[tuple[int, Token | None]]()
        self.loop = asyncio.get_running_loop()
        try:
            for index in range(len(prompts) * body.n):
                prompt, hear = prompts[index // body.n], functools.partial(self.hear, index)
                self.futures.append(
                    model.generator.submit(prompt, hear, seed=(seed + index) % 2**64, **options)
                )
                self.futures[-1].add_done_callback(functools.partial(self.hear_end, index))
                self.texts.append(TextStream(model.tokenizer, stops, prompt if continues else ()))
        except Exception:
            self.cancel()
            raise

    def hear(self, index: int, token: Token | None) -> None:
        self.loop.call_soon_threadsafe(self.events.put_nowait, (index, token))

    def hear_end(self, index: int, _future: object) -> None:
        self.hear(index, None)

    def cancel(self) -> None:
        for future in self.futures:
            future.cancel()

    async def pieces(self) -> AsyncIterator[list[Piece]]:
        """All that has come since the last, so a reader that lags gets fewer and longer ones."""
        unfinished = {index: Piece(index) for index in range(len(self.futures))}
        try:
            while unfinished:
                events = [await self.events.get()]
                events += [self.events.get_nowait() for _ in range(self.events.qsize())]
                for index, token in events:
                    if index in unfinished and unfinished[index].finish_reason is None:
                        self.extend(unfinished[index], token)
                ready = [
                    unfinished.pop(index)
                    for index, piece in list(unfinished.items())
                    if piece.text or piece.finish_reason
                ]
                unfinished |= {
                    piece.index: Piece(piece.index) for piece in ready if piece.finish_reason is None
                }
                if ready:
                    yield ready
        finally:
            self.cancel()

    def extend(self, piece: Piece, token: Token | None) -> None:
        text, future = self.texts[piece.index], self.futures[piece.index]
        if token is not None:
            self.completion_tokens += 1
            if token.id not in self.stop_tokens:
                piece.tokens.append(token)
                piece.text += text.add(token.id)
            if text.is_stopped:
                piece.finish_reason = "stop"
                future.cancel()
            return
        piece.text += text.finish()
        generation = None if future.cancelled() else future.result()
        piece.finish_reason = (
            "stop" if generation is None or text.is_stopped or generation.ending == "stop_token" else "length"
        )
        if generation is not None and piece.index % self.copies == 0:
            self.cached_tokens += generation.cached_prompt_tokens

    async def whole(self) -> list[Piece]:
        joined = [Piece(index) for index in range(len(self.futures))]
        async for pieces in self.pieces():
            for piece in pieces:
                own = joined[piece.index]
                own.text += piece.text
                own.tokens += piece.tokens
                own.finish_reason = piece.finish_reason
        return joined

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
