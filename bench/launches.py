"""Counts the launches, kernels and bytes of a small GPT-2's training step, on the CUDA test double.

pip install -r examples/requirements.txt
python bench/launches.py
"""

import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

import numpy as np
import torch
import transformers

from exports import make_parser, write_onnx
from peers.setting import helper

# Like GPT-2's own, the vocabulary is odd and is most of the weights.
CONFIG = transformers.GPT2Config(
    vocab_size=4099, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, use_cache=False
)
ROWS, LENGTH = 8, 128


def main() -> None:
    folder = make_parser(__doc__).parse_args().folder / "small-gpt2"
    model, batch = folder / "model.onnx", folder / "batch.npz"
    if not batch.exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        module = transformers.GPT2LMHeadModel(CONFIG).eval()
        # The exporter would merge equal weights into one, as all the norms' are at first.
        with torch.no_grad():
            for weight in module.parameters():
                weight += 1e-3 * torch.randn_like(weight)
        tokens = np.random.default_rng(0).integers(CONFIG.vocab_size, size=(ROWS, LENGTH + 1))
        write_onnx(module, {"input_ids": tokens[:, :-1]}, ("logits",), model)
        np.savez(batch, input_ids=tokens[:, :-1], labels=tokens[:, 1:])
    sys.exit(subprocess.run([helper("launches_bench"), model, batch], check=False).returncode)


if __name__ == "__main__":
    main()
