"""A model with its tokenizer, for the commands `chat` and `serve`."""

import asyncio
import pathlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from troupe import _native, pretrained
from troupe.checkpoints import Checkpoint, read_json, stop_tokens_in
from troupe.errors import QueueFull, Refusal
from troupe.generator import Generator, within_length
from troupe.pipeline import Pipeline
from troupe.text import Tokenizer

POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class LanguageModel:
    generator: Generator
    tokenizer: Tokenizer

    @property
    def job(self) -> Generator:
        return self.generator


class EmbeddingModel:
    """Pools an encoder's first output as Sentence Transformers' files say, or else by its mean."""

    def __init__(
        self, pipeline: Pipeline, graph: pathlib.Path, folder: pathlib.Path, waiting_max: int
    ) -> None:
        self.pipeline, self.tokenizer = pipeline, Tokenizer(folder)
        self.inputs, (self.output, *_) = _native.interface_of(graph)
        self.pooling = pooling_in(folder)
        limits = [
            self.tokenizer.tokenizer.model_max_length,
            read_json(folder / "config.json", {}).get("max_position_embeddings", np.inf),
        ]
        self.tokens_max = min(limits)
        self.room = waiting_max
        if self.output == "logits" or self.pipeline.run(self.inputs_for([0, 0]))[self.output].ndim not in (
            2,
            3,
        ):
            raise Refusal("the model neither generates text nor gives embeddings")

    def inputs_for(self, tokens: list[int]) -> dict[str, np.ndarray]:
        ids = np.array([tokens])
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return {name: known[name] for name in self.inputs if name in known}

    async def embed(self, rows: list[list[int]]) -> list[np.ndarray]:
        """Each has the length 1."""
        for number, tokens in enumerate(rows):
            if not 0 < len(tokens) <= self.tokens_max:
                raise Refusal(
                    f"input {number} has {len(tokens)} tokens, and the model takes 1 to {self.tokens_max}"
                )
        if self.room <= 0:
            raise QueueFull("the queue is full")
        self.room -= len(rows)
        futures = [self.pipeline.submit(self.inputs_for(tokens)) for tokens in rows]
        try:
            return [self.pooled(outputs[self.output][0]) for outputs in await asyncio.gather(*futures)]
        finally:
            self.room += len(rows)
            for future in futures:
                future.cancel()

    def pooled(self, states: np.ndarray) -> np.ndarray:
        if states.ndim == 2:
            states = states.mean(0) if self.pooling == "mean" else states[0 if self.pooling == "cls" else -1]
        return np.asarray(states / np.linalg.norm(states), np.float32)

    @property
    def job(self) -> Pipeline:
        return self.pipeline


def pooling_in(folder: pathlib.Path) -> str:
    kinds = {module["type"].rpartition(".")[2] for module in read_json(folder / "modules.json", [])}
    settings = read_json(folder / "1_Pooling" / "config.json", {})
    modes = [
        POOLINGS.get(key, value if key == "pooling_mode" else key)
        for key, value in settings.items()
        if key.startswith("pooling_mode") and value
    ]
    if unknown := sorted(kinds - {"Transformer", "Pooling", "Normalize"}) or (
        modes if len(modes) > 1 else [mode for mode in modes if mode not in POOLINGS.values()]
    ):
        raise Refusal(f"troupe does not compute the model's {' and '.join(map(str, unknown))}")
    return modes[0] if modes else "mean"


def load(name: str, revision: str | None, options: dict[str, Any]) -> LanguageModel | EmbeddingModel:
    """From a repository, a folder, or an ONNX file whose tokenizer is in its folder or the one above."""
    path = pathlib.Path(name)
    waiting_max = options.pop("max_waiting", 1024)
    job: Generator | Pipeline
    if path.suffix.lower() == ".onnx" or path.is_file():
        generates = "logits" in _native.interface_of(path)[1]
        folder = next(
            (one for one in path.absolute().parents[:2] if any(one.glob("tokenizer*.json"))), path.parent
        )
        if generates:
            longest = read_json(folder / "config.json", {}).get("max_position_embeddings", np.inf)
            job = Generator(path, max_waiting=waiting_max, **within_length(options, longest))
            job.stop_tokens = stop_tokens_in(folder)
        else:
            job = Pipeline(path, **options)
    else:
        checkpoint = Checkpoint(name, revision)
        path, folder = checkpoint.graph, checkpoint.folder
        job = pretrained.load(
            checkpoint, options | ({"max_waiting": waiting_max} if checkpoint.facts["generates"] else {})
        )
    if isinstance(job, Pipeline):
        return EmbeddingModel(job, path, folder, max(waiting_max, 1))
    tokenizer = Tokenizer(folder)
    ends = {*job.stop_tokens, tokenizer.tokenizer.eos_token_id} - {None}
    job.stop_tokens = sorted(token for token in ends if token < job.vocabulary_size)
    return LanguageModel(job, tokenizer)
