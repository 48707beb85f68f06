"""The models of published.py: where each comes from, its inputs, and a device that is too small for it."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import onnxruntime
import torch
import torchvision
import transformers

from command import Arrays
from exports import token_rows, write_onnx

ROWS, TOKENS = 2, 16
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "the weather is very nice today"
PHONEMES = "ðə wˈɛðɚ ɪz vˈɛɹi nˈaɪs tədˈeɪ."  # noqa: RUF001


def download(file: str) -> Callable[[str, Path], Path]:
    return lambda repository, _folder: Path(huggingface_hub.hf_hub_download(repository, file))


def made_by(arguments: list[object], model: Path) -> Path:
    if not model.exists():
        subprocess.run([str(argument) for argument in arguments], check=True)
    return model


def optimum(task: str, file: str) -> Callable[[str, Path], Path]:
    return lambda repository, folder: made_by(
        ["optimum-cli", "export", "onnx", "--model", repository, "--task", task, folder], folder / file
    )


def genai(precision: str) -> Callable[[str, Path], Path]:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "--extra_options", "hf_token=false"]
    return lambda repository, folder: made_by(
        [*builder, "-m", repository, "-p", precision, "-e", "cpu", "-o", folder, "-c", folder / "cache"],
        folder / "model.onnx",
    )


def sentences(repository: str, _model: Path) -> Arrays:
    mask = (np.arange(64) < np.linspace(16, 64, num=8, dtype=np.int64)[:, None]).astype(np.int64)
    tokens = token_rows(repository, rows=8, length=64) * mask
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def prompt(repository: str, _model: Path) -> Arrays:
    tokens = token_rows(repository, ROWS, TOKENS)
    positions = np.tile(np.arange(TOKENS), (ROWS, 1))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "position_ids": positions}


def speech(repository: str, model: Path) -> Arrays:
    """What the encoder makes of a rising tone, and the tokens that ask for an English transcript."""
    seconds = np.arange(3 * 16000) / 16000
    extractor = transformers.AutoFeatureExtractor.from_pretrained(repository)
    features = extractor(np.sin(2000 * seconds**2), sampling_rate=16000, return_tensors="np")
    encoder = onnxruntime.InferenceSession(model.with_name("encoder_model.onnx"))
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    tokens = transformers.AutoTokenizer.from_pretrained(repository).convert_tokens_to_ids(start)
    return {
        "input_ids": np.array([tokens]),
        "encoder_hidden_states": encoder.run(None, {"input_features": features["input_features"]})[0],
        "cache_position": np.arange(len(tokens)),
    }


def ssdlite(_repository: str, folder: Path) -> Path:
    """torchvision's detector with seeded weights, and with statistics that spread its scores out."""
    torch.manual_seed(0)
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        for head in model.head.classification_head.module_list:
            head[-1].weight *= 8
        model.head(list(model.backbone(torch.rand(8, 3, 320, 320) * 2 - 1).values()))
    folder.mkdir(parents=True, exist_ok=True)
    names: dict[str, Any] = {"input_names": ["image"], "output_names": ["boxes", "scores", "labels"]}
    torch.onnx.export(
        model.eval(), ([torch.rand(3, 320, 320)],), folder / "model.onnx", dynamo=False, **names
    )
    return folder / "model.onnx"


def image(_repository: str, _model: Path) -> Arrays:
    return {"image": np.random.default_rng(0).random((3, 320, 320), dtype=np.float32)}


def by_label(detections: Arrays) -> Arrays:
    """Boxes come in the order of their scores, which a rounding error can change."""
    order = np.lexsort((detections["boxes"].sum(axis=1), detections["labels"]))
    return {name: array[order] for name, array in detections.items()}


def small_mixtral() -> torch.nn.Module:
    """Seeded, with 8 experts in each of 4 layers."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
    config = transformers.MixtralConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False
    )
    model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="batched_mm"
    )
    return model.eval()


def mixtral(repository: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_onnx(small_mixtral(), small_tokens(repository, folder), ("logits",), folder / "model.onnx")
    return folder / "model.onnx"


def small_tokens(_repository: str, _model: Path) -> Arrays:
    return {"input_ids": np.random.default_rng(0).integers(0, 512, (8, 24))}


def piper_phonemes(repository: str, _model: Path) -> Arrays:
    """Each phoneme is followed by a pause. The scales turn both kinds of noise off."""
    settings = Path(huggingface_hub.hf_hub_download(repository, f"{PIPER_VOICE}.json"))
    numbers = json.loads(settings.read_text(encoding="utf-8"))["phoneme_id_map"]
    ids = [numbers[symbol][0] for symbol in "_".join(f"^{PHONEMES}$")]
    return {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def kokoro_phonemes(repository: str, _model: Path) -> Arrays:
    """A voice has a style for each number of phonemes. KOKORO_VOICE may name the file of another."""
    voice = os.environ.get("KOKORO_VOICE") or huggingface_hub.hf_hub_download(
        repository, "voices/af_heart.bin"
    )
    style = np.fromfile(voice, np.float32).reshape(-1, 1, 256)[len(PHONEMES)]
    tokenizer = Path(huggingface_hub.hf_hub_download(repository, "tokenizer.json"))
    numbers = json.loads(tokenizer.read_text(encoding="utf-8"))["model"]["vocab"]
    ids = [0, *(numbers[symbol] for symbol in PHONEMES), 0]
    return {"input_ids": np.array([ids]), "style": style, "speed": np.ones(1, np.float32)}


@dataclass(frozen=True)
class Published:
    repository: str
    fetch: Callable[[str, Path], Path]
    make_inputs: Callable[[str, Path], Arrays]
    device: str
    tolerance: float = 1e-4
    comparable: Callable[[Arrays], Arrays] = dict
    handed_over: str | None = None  # An inner tensor that is compared too. Both runtimes go on from troupe's.
    precision: str = "model"


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {
    "minilm": Published("Xenova/all-MiniLM-L6-v2", download("onnx/model.onnx"), sentences, "cpu@56MiB"),
    # A rounding error moves an activation to the next of its 256 levels.
    "minilm-int8": Published(
        "Xenova/all-MiniLM-L6-v2", download("onnx/model_quantized.onnx"), sentences, "cpu@20MiB", 5e-2
    ),
    "gpt2-cache": Published(
        "openai-community/gpt2", optimum("text-generation-with-past", "model.onnx"), prompt, "cpu@300MiB"
    ),
    "whisper": Published(
        "openai/whisper-tiny",
        optimum("automatic-speech-recognition-with-past", "decoder_model_merged.onnx"),
        speech,
        "cpu@110MiB",
    ),
    "smollm2": Published(SMOL, genai("fp32"), prompt, "cpu@256MiB"),
    "smollm2-int4": Published(SMOL, genai("int4"), prompt, "cpu@64MiB", precision="fp32"),
    "ssdlite": Published("torchvision", ssdlite, image, "cpu@24MiB", 1e-3, by_label),
    "mixtral": Published("transformers", mixtral, small_tokens, "cpu@8MiB"),
    "piper": Published("rhasspy/piper-voices", download(PIPER_VOICE), piper_phonemes, "cpu@64MiB", 1e-3),
    # It takes the phases of its STFT, which for a bin that should be real are the signs of rounding errors.
    "kokoro": Published(
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        download("onnx/model.onnx"),
        kokoro_phonemes,
        "cpu@256MiB",
        1e-2,
        handed_over="/decoder/decoder/generator/STFT_output_0",
    ),
}
