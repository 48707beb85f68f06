"""Generation, in token ids."""

import asyncio
import collections
import operator
import queue
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Unpack

from troupe import _native, arrays
from troupe.errors import QueueFull, Refusal
from troupe.jobs import Future, Job, interruptibly
from troupe.model import Source, source_of
from troupe.options import GeneratorOptions, SamplingOptions
from troupe.results import Generation, GeneratorStatistics, Token

DEFAULT_CONTEXT = 4096


class Generator(Job[_native.Generator]):
    """Generates from a causal language model: an ONNX file, a `troupe.Model` or a torch.nn.Module.

    Any thread may call it. Sequences run together, and join and leave at any token.
    """

    def __init__(self, model: Any, **options: Unpack[GeneratorOptions]) -> None:
        def load(source: Source, given: dict[str, Any]) -> _native.Generator:
            return interruptibly(lambda: _native.Generator(source.model, source.options | given))

        if arrays.is_torch(model, "Module"):
            from troupe.exporting import export_for_tokens

            export = export_for_tokens(model)
            longest = export.conditions.longest_sequence(options.get("max_context", DEFAULT_CONTEXT))
            with export.source() as source:
                job = load(source, within_length(dict(options), longest))
        else:
            job = load(source_of(model), dict(options))
        super().__init__(job, options.get("html"), model)
        self.stop_tokens: list[int] = []
        """They end the sequences that are given no `stop_token`."""

    @property
    def max_context(self) -> int:
        return self._job.max_context

    @property
    def vocabulary_size(self) -> int:
        return self._job.vocabulary_size

    def submit(
        self,
        prompt: Iterable[int],
        on_token: Callable[[Token], None] | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Future[Generation]:
        """Never waits. `on_token` is called on another thread, and must not wait for a request."""
        tokens = [operator.index(token) for token in prompt]
        given = {"stop_token": self.stop_tokens, **options}
        return self._start(
            lambda events, number, stop: self._job.submit(
                events, number, stop, tokens, given, on_token is not None
            ),
            lambda generation: generation,
            on_token,
        )

    def generate(
        self, prompts: Iterable[Iterable[int]], **options: Unpack[SamplingOptions]
    ) -> list[list[int]]:
        """The new tokens after each prompt. A prompt that is repeated gets the next seed each time."""
        futures: list[Future[Generation]] = []
        repeats = collections.Counter[tuple[int, ...]]()
        finished = 0
        try:
            for prompt in (tuple(map(operator.index, row)) for row in prompts):
                own = options | {"seed": (options.get("seed", 0) + repeats[prompt]) % 2**64}
                repeats[prompt] += 1
                while True:
                    try:
                        futures.append(self.submit(prompt, **own))
                        break
                    except QueueFull:
                        if finished == len(futures):
                            raise
                        futures[finished].result()
                        finished += 1
            return [future.result().tokens for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def stream(self, prompt: Iterable[int], **options: Unpack[SamplingOptions]) -> "TokenStream":
        return TokenStream(lambda on_token: self.submit(prompt, on_token, **options))

    def statistics(self) -> GeneratorStatistics:
        return self._job.statistics()


class TokenStream:
    """A sequence's token ids, for `for` or `async for`. Dropping it cancels the sequence."""

    def __init__(self, submit: Callable[[Callable[[Token], None]], Future[Generation]]) -> None:
        # The callbacks hold the inbox and not the stream, which can therefore be collected.
        inbox = self._inbox = Inbox()
        self.future = submit(inbox.put)
        self.future.add_done_callback(lambda _: inbox.put(None))

    def __del__(self) -> None:
        if hasattr(self, "future"):
            self.future.cancel()

    def __iter__(self) -> Iterator[int]:
        return self

    def __next__(self) -> int:
        if (token := self._unless_ended(self._inbox.tokens.get())) is None:
            raise StopIteration
        return token.id

    async def __aiter__(self) -> AsyncIterator[int]:
        async for token in self.tokens():
            yield token.id

    async def tokens(self) -> AsyncIterator[Token]:
        """With their log-probabilities."""
        loop, has_news = asyncio.get_running_loop(), asyncio.Event()
        self._inbox.wake = lambda: loop.is_closed() or loop.call_soon_threadsafe(has_news.set)
        try:
            while True:
                has_news.clear()
                if self._inbox.tokens.empty():
                    await has_news.wait()
                elif (token := self._unless_ended(self._inbox.tokens.get())) is None:
                    return
                else:
                    yield token
        finally:
            self.future.cancel()

    def _unless_ended(self, token: Token | None) -> Token | None:
        if token is None:
            self._inbox.tokens.put(None)
            if not self.future.cancelled():
                self.future.result()
        return token


class Inbox:
    def __init__(self) -> None:
        self.tokens = queue.SimpleQueue[Token | None]()
        self.wake: Callable[[], object] = lambda: None

    def put(self, token: Token | None) -> None:
        self.tokens.put(token)
        self.wake()


def within_length(options: dict[str, Any], longest: int) -> dict[str, Any]:
    """For a model that is known to take no more than `longest` tokens, which its graph may not show."""
    if options.get("max_context", 0) > longest:
        raise Refusal(
            f"the context cannot be {options['max_context']}, because the model takes at most {longest} "
            "tokens"
        )
    return {"max_context": longest} | options if longest < DEFAULT_CONTEXT else options
