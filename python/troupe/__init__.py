"""Trains, serves and generates from a model as a pipeline over several GPUs."""

import atexit

from troupe import _native
from troupe.errors import (
    Cancelled,
    DeadlineExceeded,
    DeviceLost,
    DoesNotFit,
    Error,
    QueueFull,
    Refusal,
    StageError,
)
from troupe.generator import Generator, TokenStream
from troupe.jobs import Future
from troupe.model import Model
from troupe.pipeline import Pipeline
from troupe.planning import plan
from troupe.pretrained import from_pretrained
from troupe.results import Evaluation, Generation, GeneratorStatistics, Plan, StageStatistics, Token
from troupe.trainer import Trainer

__all__ = [
    "Cancelled",
    "DeadlineExceeded",
    "DeviceLost",
    "DoesNotFit",
    "Error",
    "Evaluation",
    "Future",
    "Generation",
    "Generator",
    "GeneratorStatistics",
    "Model",
    "Pipeline",
    "Plan",
    "QueueFull",
    "Refusal",
    "StageError",
    "StageStatistics",
    "Token",
    "TokenStream",
    "Trainer",
    "from_pretrained",
    "plan",
]

atexit.register(_native.stop_logging)
