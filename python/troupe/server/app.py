"""The routes."""

import asyncio
import base64
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from troupe.errors import DeviceLost, Error, QueueFull, Refusal
from troupe.server import requests
from troupe.server.choices import Choices
from troupe.server.guards import Guard
from troupe.server.metrics import ModelMetrics
from troupe.server.responses import ChatFormat, CompletionFormat, Reply, error_response
from troupe.text_models import EmbeddingModel, LanguageModel

INPUTS_MAX = 2048


class TooLong(Refusal):
    pass


class Routes:
    def __init__(self, model: LanguageModel | EmbeddingModel, name: str) -> None:
        self.model, self.name = model, name
        self.started = int(time.time())
        self.watchers: set[asyncio.Task[None]] = set()
        self.registry = prometheus_client.CollectorRegistry()
        self.registry.register(ModelMetrics(model))

    async def health(self) -> Response:
        if failure := self.model.job.failure:
            return error_response(503, failure)
        return JSONResponse({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(
            prometheus_client.generate_latest(self.registry), media_type=prometheus_client.CONTENT_TYPE_LATEST
        )

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self.card()]})

    async def one_model(self, name: str) -> Response:
        return (
            JSONResponse(self.card())
            if name == self.name
            else error_response(404, f"the model here is {self.name}", "model_not_found")
        )

    def card(self) -> dict[str, Any]:
        return {"id": self.name, "object": "model", "created": self.started, "owned_by": "troupe"}

    async def completions(self, body: requests.Completion, request: Request) -> Response:
        model = self.language_model()
        if body.echo and body.logprobs is not None:
            raise Refusal(
                "the log-probabilities of a prompt are not supported, so echo and logprobs exclude each other"
            )
        rows = requests.rows_of(body.prompt)
        prompts = await self.tokens_of(rows)
        choices = self.start(request, body, prompts, body.max_tokens, body.logprobs or 0)
        texts = [
            (row if isinstance(row, str) else model.tokenizer.decode(row)) if body.echo else ""
            for row in rows
        ]
        form = CompletionFormat(
            model.tokenizer, body.logprobs is not None, [text for text in texts for _ in range(body.n)]
        )
        return await respond(Reply(self.name, choices, form, body.stream), body)

    async def chat(self, body: requests.Chat, request: Request) -> Response:
        model = self.language_model()
        prompt = await run_in_threadpool(
            model.tokenizer.encode_chat, [message.for_template() for message in body.messages]
        )
        count = body.max_completion_tokens or body.max_tokens or model.generator.max_context
        choices = self.start(request, body, [prompt], count, body.top_logprobs)
        return await respond(
            Reply(self.name, choices, ChatFormat(model.tokenizer, body.logprobs), body.stream), body
        )

    async def embeddings(self, body: requests.Embeddings, request: Request) -> Response:
        if not isinstance(self.model, EmbeddingModel):
            raise Refusal(f"{self.name} generates text, and gives no embeddings")
        rows = await self.tokens_of(requests.rows_of(body.input))
        work = asyncio.create_task(self.model.embed(rows))
        self.on_hang_up(request, work.cancel)
        await asyncio.wait([work])
        if work.cancelled():
            return error_response(400, "the client has hung up")
        data = [
            {"object": "embedding", "index": index, "embedding": encoded(vector, body)}
            for index, vector in enumerate(work.result())
        ]
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, rows)))
        return JSONResponse({"object": "list", "model": self.name, "data": data, "usage": usage})

    def language_model(self) -> LanguageModel:
        if not isinstance(self.model, LanguageModel):
            raise Refusal(f"{self.name} gives embeddings, and no text")
        return self.model

    async def tokens_of(self, rows: list[Any]) -> list[list[int]]:
        if len(rows) > INPUTS_MAX:
            raise Refusal(f"a request may have {INPUTS_MAX} inputs, and this has {len(rows)}")
        return await run_in_threadpool(
            lambda: [self.model.tokenizer.encode(row) if isinstance(row, str) else row for row in rows]
        )

    def start(
        self,
        request: Request,
        body: requests.Sampling,
        prompts: list[list[int]],
        count: int,
        alternatives: int,
    ) -> Choices:
        model = self.language_model()
        if (longest := max(map(len, prompts))) >= model.generator.max_context:
            raise TooLong(
                f"the prompt has {longest} tokens, which leaves no room in a context of "
                f"{model.generator.max_context}"
            )
        choices = Choices(
            model, body, prompts, count, alternatives, continues=isinstance(body, requests.Completion)
        )
        self.on_hang_up(request, choices.cancel)
        return choices

    def on_hang_up(self, request: Request, cancel: Callable[[], object]) -> None:
        """A response that has been sent counts as a hang-up too, so no watcher stays."""

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            cancel()

        watcher = asyncio.create_task(watch())
        self.watchers.add(watcher)
        watcher.add_done_callback(self.watchers.discard)


async def respond(reply: Reply, body: requests.Sampling) -> Response:
    if not body.stream:
        return JSONResponse(await reply.whole())
    events = reply.events(body.stream_options.include_usage)
    return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def encoded(vector: np.ndarray, body: requests.Embeddings) -> Any:
    if body.dimensions not in (None, len(vector)):
        raise Refusal(f"the model's embeddings have {len(vector)} dimensions")
    return (
        base64.b64encode(vector.tobytes()).decode() if body.encoding_format == "base64" else vector.tolist()
    )


async def answer_error(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, str(error.detail))
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return error_response(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
    status = (
        400
        if isinstance(error, Refusal)
        else 429
        if isinstance(error, QueueFull)
        else 503
        if isinstance(error, DeviceLost)
        else 500
    )
    return error_response(
        status, str(error), "context_length_exceeded" if isinstance(error, TooLong) else None
    )


def make_app(model: LanguageModel | EmbeddingModel, name: str, api_key: str | None, is_open: bool) -> FastAPI:
    app, routes = FastAPI(openapi_url=None), Routes(model, name)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.one_model)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/embeddings")(routes.embeddings)
    for kind in (HTTPException, RequestValidationError, Error):
        app.add_exception_handler(kind, answer_error)
    app.add_middleware(Guard, api_key=api_key, is_open=is_open)
    return app
