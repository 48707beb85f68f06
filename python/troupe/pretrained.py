"""From a model's name to a running pipeline."""

import logging
from typing import TYPE_CHECKING, Any, Unpack

from troupe import _native
from troupe.errors import DoesNotFit
from troupe.generator import Generator, within_length
from troupe.options import GeneratorOptions, Path
from troupe.pipeline import Pipeline

if TYPE_CHECKING:
    from troupe.checkpoints import Checkpoint


def from_pretrained(name: Path, *, revision: str | None = None, **options: Unpack[GeneratorOptions]) -> Any:
    """A Generator for a causal model in a Hugging Face repository or folder, and a Pipeline for any other.

    The graph is exported once, and kept in $TROUPE_CACHE or ~/.cache/troupe. The weights go from their
    safetensors files straight to their devices. No code of the repository's is run.
    """
    from troupe.checkpoints import Checkpoint

    return load(Checkpoint(name, revision), dict(options))


def load(checkpoint: "Checkpoint", options: dict[str, Any]) -> Generator | Pipeline:
    """GPUs compute in the checkpoint's own precision. Host devices are faster in float32, if that fits."""
    dtype = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    precision = {"bfloat16": "bf16", "float16": "fp16"}.get(dtype)
    if precision is None or "precision" in options:
        return start(checkpoint, options)
    if not _native.has_gpu(options.get("devices")):
        try:
            return start(checkpoint, options)
        except DoesNotFit:
            logging.getLogger("troupe").info(
                "float32 does not fit, so it computes in the checkpoint's %s", dtype
            )
    return start(checkpoint, options | {"precision": precision})


def start(checkpoint: "Checkpoint", options: dict[str, Any]) -> Generator | Pipeline:
    from troupe.checkpoints import stop_tokens_in

    if not checkpoint.facts["generates"]:
        return Pipeline(checkpoint.source(), **options)
    generator = Generator(checkpoint.source(), **within_length(options, checkpoint.facts["longest"]))
    generator.stop_tokens = [
        token for token in stop_tokens_in(checkpoint.folder) if token < generator.vocabulary_size
    ]
    return generator
