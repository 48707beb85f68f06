"""Exports small language models in each way that people do, with the greedy tokens of `transformers`.

Run it in this folder, with the names of the fixtures to make. Optimum needs transformers 4, and made merged
decoders until its version 1.22.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "examples"))

import numpy as np
import onnx
import onnxruntime
import torch
import transformers

import check_decoders as decoders

decoders.COMMON |= {"hidden_size": 16, "num_attention_heads": 2}
decoders.LLAMA |= {"intermediate_size": 16, "num_key_value_heads": 1}
for settings in decoders.ARCHITECTURES.values():
    settings |= {key: value for key, value in decoders.LLAMA.items() if key in settings}


def export_with_optimum(model, folder, merged):
    from optimum.exporters.onnx import main_export

    model.config.use_cache = True
    model.save_pretrained(folder / "module")
    legacy = {"legacy": True} if merged else {}
    main_export(
        str(folder / "module"), folder, task="text-generation-with-past", do_validation=False, **legacy
    )
    return folder / ("decoder_model_merged.onnx" if merged else "model.onnx")


def export_with_genai(folder):
    """Gives the file, and a stand-in for the module that runs it on ONNX Runtime."""
    decoders.COMMON |= {"hidden_size": 32, "eos_token_id": 0, "bos_token_id": 0}
    decoders.ARCHITECTURES["llama"]["intermediate_size"] = 64
    decoders.make_model("llama").save_pretrained(folder / "module")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.save_pretrained(folder / "module")  # The builder wants one, and nothing reads it.
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", folder / "module"]
    options = ["--extra_options", "accuracy_level=1", "hf_token=false"]
    subprocess.run([*builder, "-p", "int4", "-e", "cpu", "-o", folder, "-c", folder, *options], check=True)
    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def run(tokens):
        feed = {"input_ids": tokens.numpy(), "attention_mask": np.ones(tokens.shape, np.int64)}
        empty = np.zeros((1, 1, 0, 16), np.float32)
        logits = session.run(
            ["logits"], {one.name: feed.get(one.name, empty) for one in session.get_inputs()}
        )
        return transformers.modeling_outputs.CausalLMOutput(logits=logits[0])

    return folder / "model.onnx", run


def save_without_notes(source, target):
    model = onnx.load(source)
    del model.graph.value_info[:]
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    onnx.save(model, target)


def make_decoder(name):
    architecture, exporter = name.split("-")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        path, model = folder / "model.onnx", decoders.make_model(architecture)
        if exporter == "genai":
            path, model = export_with_genai(folder)
        elif exporter in ("optimum", "merged"):
            path = export_with_optimum(model, folder, exporter == "merged")
        else:
            decoders.export_plain(model, exporter, path)
        save_without_notes(path, f"{name}.onnx")
        decoders.save_answers(model, folder)
        Path(f"{name}.npz").write_bytes((folder / "prompts.npz").read_bytes())


def make_sampling():
    """The probabilities of the next token, after a prompt, under several settings."""
    logits, prompt = [0.3, 2.0, -1.0, 1.2, 1.9, -0.2, 0.9, -3.0], [1, 2, 2, 6]
    cases = []
    for temperature, top_k, top_p, penalty in [
        (1, 8, 1, 1),
        (0.5, 3, 1, 1),
        (2, 8, 0.7, 1),
        (0.8, 5, 0.9, 1.7),
    ]:
        processors = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(float(penalty)),
                transformers.TemperatureLogitsWarper(float(temperature)),
                transformers.TopKLogitsWarper(top_k),
                transformers.TopPLogitsWarper(top_p),
            ]
        )
        scores = processors(torch.tensor([prompt]), torch.tensor([logits]))
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "penalty": penalty}
        cases.append(settings | {"probabilities": scores.softmax(-1)[0].tolist()})
    logarithms = torch.tensor(logits).log_softmax(-1).tolist()
    answers = {"logits": logits, "prompt": prompt, "log_probabilities": logarithms, "cases": cases}
    Path("sampling.json").write_text(json.dumps(answers) + "\n")


for wanted in sys.argv[1:]:
    make_sampling() if wanted == "sampling" else make_decoder(wanted)
