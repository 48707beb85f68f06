"""What jobs report. The fields are those of the C++ library's structs, with sizes in bytes."""

import html
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Token(NamedTuple):
    id: int
    log_probability: float
    alternatives: list[tuple[int, float]]


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    ending: Literal["stop_token", "max_new_tokens", "context"]
    cached_prompt_tokens: int
    first_token_seconds: float


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float | None
    perplexity: float | None


@dataclass(frozen=True)
class StageStatistics:
    first_node: str
    device: int
    state: int
    device_memory: int
    device_peak: int
    busy_seconds: float
    queue_depth: int


@dataclass(frozen=True)
class GeneratorStatistics:
    prompt_tokens: int
    cached_prompt_tokens: int
    generated_tokens: int
    preemptions: int
    running: int
    waiting: int
    cache_tokens: int
    cache_tokens_in_use: int
    stages: list[StageStatistics]


@dataclass(frozen=True)
class Plan:
    first_nodes: list[str]
    micro_batches: int
    device_memory: list[int]
    seconds: float
    cache_tokens: int
    text: str = field(repr=False)
    page: str = field(default="", repr=False)

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return framed(self.page)


def framed(page: str) -> str:
    """For a notebook, whose styles and scripts the page must not touch."""
    style = "width: 100%; height: 800px; border: 0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
