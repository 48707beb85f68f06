import os

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}

import pytest
import tokenizers
import torch
import transformers

from models import small_llama

torch.set_num_threads(1)

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TROUPE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tokenizer():
    """A token for each byte, and two special ones."""
    bytes_only = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {letter: number for number, letter in enumerate(sorted(bytes_only.alphabet()))}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.pre_tokenizer, inner.decoder = bytes_only, tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<|start|>", eos_token="<|end|>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory, tokenizer):
    """As a model is published: tied, in bfloat16, in shards."""
    folder = tmp_path_factory.mktemp("llama")
    model = small_llama(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    model.bfloat16().save_pretrained(folder, max_shard_size="16KB")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def llama(llama_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(llama_folder, dtype="float32")
