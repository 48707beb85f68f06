"""Runs models as they are published, on three devices of which none could hold one.

pip install -r examples/requirements.txt
pipx install --include-deps 'optimum-onnx[onnxruntime]'   # Apart, since it pins an older transformers.
python examples/published.py

Each is compared with ONNX Runtime: a decoder for a prompt, and then for a next token with troupe's own cache.
Whisper transcribes what the voices say, and the mixture of experts also trains beside PyTorch.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import transformers

import command
from command import MIB, Arrays, Checks
from exports import make_parser
from finetune_distilgpt2 import check_losses, train_with_pytorch, train_with_troupe
from published_models import MODELS, SENTENCE, Published, small_mixtral

CACHE = "past_key_values"
GIVEN = "given:"
SAMPLE_RATES = {"piper": 22050, "kokoro": 24000}


def open_reference(path: Path, handed_over: str | None) -> onnxruntime.InferenceSession:
    """Keeps ONNX Runtime from rounding the activations of MatMulNBits to int8, as --precision fp32 does."""
    model = onnx.load(path)
    levels = [one for node in model.graph.node for one in node.attribute if one.name == "accuracy_level"]
    for level in levels:
        level.i = 1
    if handed_over:
        for node in model.graph.node:
            node.input[:] = [GIVEN + name if name == handed_over else name for name in node.input]
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(GIVEN + handed_over, onnx.TensorProto.FLOAT, None)
        )
        model.graph.output.append(onnx.ValueInfoProto(name=handed_over))
    return onnxruntime.InferenceSession(model.SerializeToString() if levels or handed_over else path)


def spelled_out(session: onnxruntime.InferenceSession, inputs: Arrays, outputs: Arrays) -> Arrays:
    """ONNX Runtime needs the inputs that troupe supplies by itself."""
    feed = dict(inputs)
    for wanted in session.get_inputs():
        if wanted.name == "use_cache_branch":
            feed[wanted.name] = np.array([any(name.startswith(CACHE) for name in inputs)])
        elif wanted.name.startswith(GIVEN):
            feed[wanted.name] = outputs[wanted.name.removeprefix(GIVEN)]
        elif wanted.name not in inputs:
            feed[wanted.name] = outputs[wanted.name.replace(CACHE, "present")][:, :, :0]
    return feed


def next_step(inputs: Arrays, outputs: Arrays) -> Arrays:
    following = inputs | {"input_ids": outputs["logits"][:, -1:].argmax(axis=-1)}
    if "attention_mask" in inputs:
        following["attention_mask"] = np.pad(inputs["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
    for name in {"position_ids", "cache_position"} & inputs.keys():
        following[name] = inputs[name][..., -1:] + 1
    present = {name: array for name, array in outputs.items() if name.startswith("present")}
    return following | {name.replace("present", CACHE): array for name, array in present.items()}


class Trial:
    def __init__(self, checks: Checks, source: Published, model: Path, scratch: Path) -> None:
        self.checks, self.source = checks, source
        self.session = open_reference(model, source.handed_over)
        self.inputs, self.outputs = scratch / "in.npz", scratch / "out.npz"
        chosen = [f"--outputs={output.name}" for output in self.session.get_outputs() if source.handed_over]
        chosen.append(f"--precision={source.precision}")
        self.flags = ["run", model, "--input", self.inputs, "--output", self.outputs, *chosen, "--devices"]

    def compare(self, step: str, inputs: Arrays) -> Arrays:
        np.savez(self.inputs, allow_pickle=False, **inputs)
        report, _ = command.run(*self.flags, ",".join([self.source.device] * 3))
        outputs = command.load_arrays(self.outputs)
        names = [output.name for output in self.session.get_outputs()]
        answers = self.session.run(names, spelled_out(self.session, inputs, outputs))
        actual, expected = (
            self.source.comparable(outputs),
            self.source.comparable(dict(zip(names, answers, strict=True))),
        )
        # With a cache, a merged decoder gives the encoder's keys and values as empty tensors.
        error = np.max(
            [
                command.relative_error(actual[name], array)
                for name, array in expected.items()
                if array.size or actual[name].size
            ]
        )
        peaks = ", ".join(f"{device['peak_bytes'] / MIB:.0f}" for device in report["devices"])
        self.checks.expect(
            error <= self.source.tolerance,
            f"{step}: all {len(names)} outputs are ONNX Runtime's to {error:.1e}, with peaks of {peaks} MiB",
        )
        return outputs

    def check_refusal(self) -> None:
        outcome = command.attempt(*self.flags, self.source.device)
        refused = outcome.status == command.REFUSED and "does not fit" in outcome.messages
        self.checks.expect(refused, f"it does not fit one {self.source.device}")


def check_speech(checks: Checks, waveform: np.ndarray, sample_rate: int) -> None:
    recognizer = "openai/whisper-tiny"
    samples = np.interp(
        np.arange(0, waveform.size, sample_rate / 16000), np.arange(waveform.size), waveform.ravel()
    )
    processor = transformers.AutoProcessor.from_pretrained(recognizer)
    features = processor(samples, sampling_rate=16000, return_tensors="pt")["input_features"]
    model = transformers.WhisperForConditionalGeneration.from_pretrained(recognizer)
    heard = processor.batch_decode(model.generate(features, language="en"), skip_special_tokens=True)[0]
    checks.expect(heard.lower().strip(" .!") == SENTENCE, f"Whisper hears {heard.strip()!r}")


def check_training(checks: Checks, model: Path, scratch: Path) -> None:
    batches = np.random.default_rng(1).integers(0, 64, (10, 4, 32))
    losses = train_with_troupe(model, batches, "cpu@32MiB,cpu@32MiB,cpu@32MiB", scratch / "trained.onnx")
    check_losses(checks, losses, train_with_pytorch(small_mixtral(), batches))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()

    checks = Checks()
    for name in options.models:
        source = MODELS[name]
        model = source.fetch(source.repository, options.folder / name)
        print(f"{name} on three {source.device}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            trial = Trial(checks, source, model, Path(scratch))
            wanted = {one.name for one in trial.session.get_inputs()}
            inputs = {
                key: one for key, one in source.make_inputs(source.repository, model).items() if key in wanted
            }
            is_decoder = any(key.startswith(CACHE) for key in wanted)
            outputs = trial.compare("a prompt" if is_decoder else "a batch", inputs)
            trial.check_refusal()
            if is_decoder:
                trial.compare("the next token", next_step(inputs, outputs))
            if name in SAMPLE_RATES:
                check_speech(checks, outputs[trial.session.get_outputs()[0].name], SAMPLE_RATES[name])
            if name == "mixtral":
                check_training(checks, model, Path(scratch))
    checks.exit()


if __name__ == "__main__":
    main()
