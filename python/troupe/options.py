"""Keyword arguments: the program's flags, with underscores. A flag that may be repeated takes a list too."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

Path = str | os.PathLike[str]
Patterns = str | Sequence[str]
Devices = str | Sequence[str]


class ModelOptions(TypedDict, total=False):
    """For a model that is not a `troupe.Model` yet."""

    adapter: Path
    quantize: Literal["none", "int8", "int4"]
    lora_rank: int
    lora_alpha: float
    lora_targets: Patterns
    lora_dropout: float
    tie: Patterns
    untie: Patterns
    no_tie: bool


class PipelineOptions(ModelOptions, total=False):
    devices: Devices
    devices_file: Path
    threads: int
    micro_batches: int
    replicas: int
    cut: Patterns
    max_shape: Mapping[str, Sequence[int]]
    outputs: Patterns
    whole: Patterns
    seed: int
    join_requests: bool
    precision: Literal["model", "fp32", "tf32", "bf16", "fp16"]
    timeout: float
    slowdown_patience: float
    plan: Path
    profile: Path
    node_stats: Path
    save_plan: Path
    memory_profile: Path
    annotate: Path
    nvtx: Literal["off", "stages", "nodes"]
    capture: tuple[int, int]
    trace: Path
    html: Path
    report: Path
    dump: Patterns
    dump_dir: Path
    check_finite: bool


class Group(TypedDict, total=False):
    """As one of PyTorch's parameter groups, with patterns for its `params`."""

    params: Patterns
    lr: float
    weight_decay: float
    momentum: float
    betas: tuple[float, float]
    eps: float


class TrainingOptions(PipelineOptions, total=False):
    loss: str
    labels: str
    shift_labels: bool
    class_axis: int
    label_smoothing: float
    lr: float
    weight_decay: float
    momentum: float
    betas: tuple[float, float]
    eps: float
    clip_norm: float
    warmup_steps: int
    lr_decay: Literal["none", "cosine", "linear"]
    no_decay: Patterns
    group: Group | Sequence[Group]
    trainable: Patterns
    freeze: Patterns
    padding_row: Mapping[str, int | None]
    schedule: str
    chunks: int
    recompute: Literal["auto", "none", "cheap", "all"]
    batch_size: int
    epochs: float
    steps: int
    shuffle: bool
    trim: str
    checkpoint: Path
    checkpoint_every: int
    checkpoint_minutes: float
    keep: int
    keep_best: bool
    resume: bool
    new_data: bool


class GeneratorOptions(PipelineOptions, total=False):
    max_context: int
    max_sequences: int
    max_waiting: int
    cache_tokens: int
    batch_tokens: int
    no_prefix_cache: bool


class PlanOptions(TrainingOptions, GeneratorOptions, total=False):
    gpu: str


class SamplingOptions(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    seed: int
    stop_token: int | Sequence[int]
    alternatives: int
