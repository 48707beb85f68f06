"""Times `troupe plan` on Llamas that are too large to run here. Their plans are simulations.

pip install -r examples/requirements.txt .
python bench/planning.py
"""

import argparse
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import transformers

from troupe import exporting

# The width, the width of the feed-forward layers, the layers and the heads.
LLAMAS = {"70B": (8192, 28672, 80, 64), "405B": (16384, 53248, 126, 128)}

QLORA = "--shape input_ids=1x2048 --lora-rank 8 --quantize int4 --gpu rtx4090 --devices cuda:0-1@24GiB"
JOBS = [
    ("70B", QLORA + " --lora-targets q_proj,v_proj"),
    ("70B", QLORA),
    ("405B", "--shape input_ids=2048x4096 --gpu h100 --devices cuda:0-511 --replicas 4"),
    ("405B", "--shape input_ids=2048x4096 --gpu h100 --devices cuda:0-511"),
    ("405B", "--shape input_ids=2048x4096 --gpu h100 --devices cuda:0-63"),
]


def export(name: str, path: Path) -> None:
    """Its graph alone."""
    width, inner, layers, heads = LLAMAS[name]
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        use_cache=False,
    )
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    example = {"input_ids": torch.ones(2, 16, dtype=torch.int64)}
    with exporting.Export(module, example, exporting.first_output).source(needs_weights=False) as source:
        shutil.copy(str(source.model), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()), help="keeps the exports")
    folder = parser.parse_args().folder
    for name, flags in JOBS:
        path = folder / f"llama-{name}.onnx"
        if not path.exists():
            export(name, path)
        start = time.perf_counter()
        command = [
            "troupe",
            "plan",
            str(path),
            "--train",
            "--labels",
            "input_ids",
            "--shift-labels",
            *flags.split(),
        ]
        said = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
        ).stdout
        print(f"== {name} {flags}: {time.perf_counter() - start:.1f} s")
        print(*(line for line in said.splitlines() if not re.match(r" *\d+ +(\d+ )?cuda:", line)), sep="\n")


if __name__ == "__main__":
    main()
