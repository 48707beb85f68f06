"""Hugging Face's checkpoints: the graph is exported once and cached, and the weights stay in their files."""

import hashlib
import json
import logging
import os
import pathlib
import tempfile
from importlib.metadata import version
from typing import Any

import huggingface_hub
import safetensors

from troupe.errors import Refusal
from troupe.model import Source
from troupe.options import Path

# To be raised when the graph of the same model would be another.
GRAPH_FORMAT = 1

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]


def cache_folder() -> pathlib.Path:
    usual = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache", "troupe")
    return pathlib.Path(os.environ.get("TROUPE_CACHE") or usual)


def read_json(path: pathlib.Path, default: Any = None) -> Any:
    if default is not None and not path.exists():
        return default
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read {path}: {error}") from error


def download(name: str, revision: str | None) -> pathlib.Path:
    try:
        patterns = [*SMALL_FILES, "model.safetensors", "model-*.safetensors"]
        others = ["onnx/*", "openvino/*", "original/*", "runs/*"]
        return pathlib.Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=others
            )
        )
    except (OSError, ValueError) as error:
        raise Refusal(f"{name} is no folder, and cannot be downloaded as a repository: {error}") from error


def stop_tokens_in(folder: pathlib.Path) -> list[int]:
    settings = read_json(folder / "config.json", {}) | read_json(folder / "generation_config.json", {})
    given = settings.get("eos_token_id")
    return [] if given is None else [given] if isinstance(given, int) else given


class Checkpoint:
    """A repository or a folder. None of its code is run."""

    def __init__(self, name: Path, revision: str | None = None) -> None:
        self.folder = (
            pathlib.Path(name) if pathlib.Path(name).is_dir() else download(os.fspath(name), revision)
        )
        self.config = read_json(self.folder / "config.json")
        if "quantization_config" in self.config:
            raise Refusal(
                f"{name} is quantised already; take its floating-point weights, and give `quantize`"
            )
        self.files = self.weight_files()
        self.stored = {name for file in self.files for name in names_in(file)}
        settings = [
            GRAPH_FORMAT,
            version("torch"),
            version("transformers"),
            self.config,
            sorted(self.stored),
            self.embeds,
        ]
        self.graph = (
            cache_folder()
            / f"{hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]}.onnx"
        )
        if not self.graph.exists() or not self.graph.with_suffix(".json").exists():
            self.export()
        self.facts = read_json(self.graph.with_suffix(".json"))

    @property
    def embeds(self) -> bool:
        """Sentence Transformers lists the modules that follow its model."""
        return (self.folder / "modules.json").exists()

    def source(self) -> Source:
        return Source(self.graph, {"weights": {"files": [str(file) for file in self.files]}})

    def weight_files(self) -> list[pathlib.Path]:
        index = read_json(self.folder / "model.safetensors.index.json", {})
        whole = (self.folder / "model.safetensors").exists() or not index
        names = ["model.safetensors"] if whole else sorted(set(index["weight_map"].values()))
        for name in names:
            if pathlib.PurePath(name).name != name or not (self.folder / name).is_file():
                raise Refusal(
                    f"{self.folder} has no {name}; troupe reads only safetensors, since pickles can run code"
                )
        return [self.folder / name for name in names]

    def export(self) -> None:
        from troupe.architectures import export_without_weights

        logging.getLogger("troupe").info("exporting the graph, once, to %s", self.graph)
        self.graph.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.graph.parent) as scratch:
            draft = pathlib.Path(scratch, self.graph.name)
            facts = export_without_weights(self.folder, self.stored, self.embeds, draft)
            draft.with_suffix(".json").write_text(json.dumps(facts))
            for suffix in (".json", ".onnx"):
                draft.with_suffix(suffix).replace(self.graph.with_suffix(suffix))


def names_in(file: pathlib.Path) -> list[str]:
    try:
        with safetensors.safe_open(file, "numpy") as tensors:
            return list(tensors.keys())
    except safetensors.SafetensorError as error:
        raise Refusal(f"cannot read {file}: {error}") from error
