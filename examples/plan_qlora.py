"""Plans QLoRA of a Llama of 70 billion weights, at 2,048 tokens, for two GPUs of 24 GiB. It needs no GPU and
no weights, and its figures are a simulation.

pip install -r examples/requirements.txt .
python examples/plan_qlora.py
"""

import torch
import transformers

import troupe

CONFIG = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    use_cache=False,
)


def main() -> None:
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    tokens = torch.ones(2, 2048, dtype=torch.int64)
    batch = {"input_ids": tokens, "labels": tokens}
    print(
        troupe.plan(
            module, batch, train=True, lora_rank=8, quantize="int4", devices="cuda:0@24GiB,cuda:1@24GiB"
        )
    )


if __name__ == "__main__":
    main()
