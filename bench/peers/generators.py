"""ONNX Runtime GenAI and llama.cpp, generating greedily from token ids."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import onnxruntime_genai
import transformers

Prompts = list[list[int]]

# Takes the prompts and the number of new tokens for each, and gives the seconds.
Timer = Callable[[Prompts, int], float]


def genai(folder: Path, threads: int, together: bool) -> Timer:
    """On a CPU it has no continuous batching, so prompts go in one padded batch or one after another."""
    config = onnxruntime_genai.Config(str(folder))
    config.overlay(
        f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {threads}}}}}}}}}'
    )
    model = onnxruntime_genai.Model(config)
    padding = onnxruntime_genai.Tokenizer(model).pad_token_id

    def time_batch(prompts: Prompts, count: int) -> float:
        longest = max(map(len, prompts))
        settings = onnxruntime_genai.GeneratorParams(model)
        settings.set_search_options(
            batch_size=len(prompts), max_length=longest + count, min_length=longest + count, do_sample=False
        )
        generator = onnxruntime_genai.Generator(model, settings)
        start = time.perf_counter()
        generator.append_tokens(np.array([row + [padding] * (longest - len(row)) for row in prompts]))
        for _ in range(count):
            generator.generate_next_token()
        return time.perf_counter() - start

    return time_batch if together else lambda prompts, count: sum(time_batch([row], count) for row in prompts)


def write_gguf(repository: str, path: Path) -> None:
    """Every matrix in Q4_0, which has the ONNX file's blocks of 32 and is llama.cpp's fastest on a CPU."""
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype="float32")
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        weights = tensor.numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, where transformers rotates the two halves of a head.
            halves = weights.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        kind = gguf.GGMLQuantizationType.Q4_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        own_name = str(names.get_name(name, try_suffixes=[".weight"]))
        writer.add_tensor(own_name, gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@llama_cpp.llama_log_callback
def ignore_log(_level: int, _text: bytes, _data: Any) -> None:
    pass


def llama(path: Path, threads: int, flash_attention: bool, unified_cache: bool) -> Timer:
    """All prompts go in one batch, and then each step decodes a token of every sequence."""
    llama_cpp.llama_log_set(ignore_log, None)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def decode(context: Any, batch: Any, tokens: list[tuple[int, int, int, bool]]) -> list[int]:
        batch.n_tokens = len(tokens)
        for place, (sequence, position, token, is_last) in enumerate(tokens):
            batch.token[place], batch.pos[place], batch.logits[place] = token, position, is_last
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, sequence
        if llama_cpp.llama_decode(context, batch) != 0:
            raise RuntimeError("llama.cpp could not decode")
        rows = [llama_cpp.llama_get_logits_ith(context, place) for place, one in enumerate(tokens) if one[3]]
        return [int(np.ctypeslib.as_array(row, (vocabulary,)).argmax()) for row in rows]

    def run(prompts: Prompts, count: int) -> float:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = len(prompts) * (max(map(len, prompts)) + count + 256)
        settings.n_seq_max = len(prompts)
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type, settings.kv_unified = int(flash_attention), unified_cache
        context = llama_cpp.llama_init_from_model(model, settings)
        batch = llama_cpp.llama_batch_init(settings.n_batch, 0, 1)
        tokens = [
            (sequence, position, token, position == len(row) - 1)
            for sequence, row in enumerate(prompts)
            for position, token in enumerate(row)
        ]
        start = time.perf_counter()
        for step in range(count):
            chosen = decode(context, batch, tokens)
            tokens = [
                (sequence, len(row) + step, chosen[sequence], True) for sequence, row in enumerate(prompts)
            ]
        seconds = time.perf_counter() - start
        llama_cpp.llama_batch_free(batch)
        llama_cpp.llama_free(context)
        return seconds

    return run
