"""`troupe serve` and `troupe chat`, through OpenAI's own client."""

import contextlib
import http.client
import io
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
import transformers
from fastapi.testclient import TestClient

from models import greedy_tokens, shaken, traced
from troupe import __main__ as command
from troupe import text_models
from troupe.server.app import make_app

MESSAGES = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
KEY = {"Authorization": "Bearer secret", "Content-Type": "application/json"}


class Server:
    def __init__(self, folder):
        flags = [
            "--port",
            "0",
            "--api-key",
            "secret",
            "--devices",
            "cpu,cpu",
            "--max-sequences",
            "8",
            "--max-waiting",
            "2",
        ]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "troupe", "serve", folder, *flags], stderr=subprocess.PIPE, text=True
        )
        said = ""
        while not (found := re.search(r"http://127.0.0.1:(\d+)/v1", said)):
            said += (line := self.process.stderr.readline())
            assert line, said
        self.port = int(found[1])
        self.client = openai.OpenAI(base_url=found[0], api_key="secret", max_retries=0)

    def send(self, path, body=None, headers=KEY):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request(
            "GET" if body is None else "POST",
            path,
            json.dumps(body) if isinstance(body, dict) else body,
            headers,
        )
        return connection

    def metric(self, name):
        return float(
            re.search(rf"^troupe_{name} (.*)", self.send("/metrics").getresponse().read().decode(), re.M)[1]
        )

    def wait_until(self, name, value):
        while self.metric(name) != value:
            time.sleep(0.002)


@pytest.fixture(scope="module")
def server(llama_folder):
    server = Server(llama_folder)
    yield server
    # A request that is running is finished.
    running = server.send("/v1/completions", ENDLESS)
    server.wait_until("running", 1)
    server.process.send_signal(signal.SIGTERM)
    assert json.load(running.getresponse())["usage"]["completion_tokens"] == 2000
    assert (server.process.wait(), server.process.stderr.read()) == (0, "")


def chat_answer(llama, tokenizer, count):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    return prompt, greedy_tokens(llama, prompt, count)


def test_chat_whole_and_streamed(server, llama, tokenizer):
    prompt, tokens = chat_answer(llama, tokenizer, 12)
    request = {
        "model": server.client.models.list().data[0].id,
        "messages": MESSAGES,
        "max_tokens": 12,
        "temperature": 0,
        "tools": [],
        "stop": None,
    }
    whole = server.client.chat.completions.create(**request, logprobs=True, top_logprobs=2)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        tokenizer.decode(tokens),
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 12)
    expected = llama(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).topk(2).values.tolist()
    assert [one.logprob for one in whole.choices[0].logprobs.content[0].top_logprobs] == pytest.approx(
        expected, abs=1e-4
    )

    *chunks, last = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == tokenizer.decode(tokens)
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_completions_honour_seed_stop_and_logprobs(server):
    def complete(**options):
        return server.client.completions.create(
            model="any", prompt="Once", max_tokens=40, extra_body={"ignore_eos": True}, **options
        ).choices

    first, second = complete(seed=7, n=2, logprobs=1)
    assert first.text == complete(seed=7)[0].text != second.text
    assert len(first.logprobs.token_logprobs) == 40
    assert complete()[0].text != complete()[0].text
    stop = first.text[20:23]
    (stopped,) = complete(seed=7, stop=[stop], echo=True)
    assert (stopped.text, stopped.finish_reason) == ("Once" + first.text[: first.text.index(stop)], "stop")


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("completions", {"prompt": "a" * 2048}, 400, "context_length_exceeded"),
        ("completions", {"prompt": [[1], [999]]}, 400, "the token 999"),
        ("completions", {"prompt": "\ud800"}, 400, "not valid Unicode"),
        ("completions", {"prompt": "a", "n": 11, "max_tokens": 2000}, 429, "queue is full"),
        ("completions", {"prompt": "a", "presence_penalty": 1}, 400, "presence_penalty is not supported"),
        ("completions", "{", 400, "JSON"),
        ("completions", {"prompt": "a" * (5 << 20)}, 413, "more than"),
        (
            "chat/completions",
            {"messages": MESSAGES, "tools": [{"type": "function"}]},
            400,
            "tools is not supported",
        ),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("embeddings", {"input": "a"}, 400, "gives no embeddings"),
        ("nothing", None, 404, "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_errors_have_openais_format(server, path, body, status, words):
    response = server.send(f"/v1/{path}", body).getresponse()
    assert response.status == status
    assert words in "{message} {code}".format(**json.load(response)["error"])
    server.wait_until("cache_tokens_in_use", 0)


def test_only_health_needs_no_key(server):
    assert [
        server.send(path, headers={}).getresponse().status for path in ("/health", "/metrics", "/v1/models")
    ] == [200, 401, 401]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_pages(server, stream):
    server.wait_until("running", 0)
    before = server.metric("generated_tokens_total")
    with contextlib.closing(server.send("/v1/completions", ENDLESS | {"stream": stream, "n": 8})):
        server.wait_until("running", 8)
    server.wait_until("cache_tokens_in_use", 0)
    assert server.metric("generated_tokens_total") - before < 8 * 2000


def test_embeddings_from_an_onnx_file_beside_its_tokenizer(tokenizer):
    class Encoder(torch.nn.Embedding):
        def forward(self, input_ids):
            return super().forward(input_ids).cumsum(1)

    encoder = shaken(Encoder(len(tokenizer), 6))
    traced(encoder, "model.onnx", input_ids=torch.ones(2, 3, dtype=torch.int64))
    tokenizer.save_pretrained(".")
    transformers.BertConfig(max_position_embeddings=9).save_pretrained(".")
    texts = ["one", "the other"]
    expected = [
        torch.nn.functional.normalize(encoder(torch.tensor([tokenizer.encode(text)])).mean(1))[0].tolist()
        for text in texts
    ]
    with TestClient(
        make_app(text_models.load("model.onnx", None, {}), "own", None, False), "http://localhost"
    ) as local:
        client = openai.OpenAI(base_url="http://localhost/v1", api_key="none", http_client=local)
        for options in ({}, {"encoding_format": "float"}):  # The client asks for base64 by itself.
            np.testing.assert_allclose(
                [one.embedding for one in client.embeddings.create(model="own", input=texts, **options).data],
                expected,
                atol=1e-6,
            )
        assert local.post("/v1/embeddings", json={"input": "far too long"}).status_code == 400
        assert [
            local.get("/v1/models", headers={name: value}).status_code
            for name, value in [("Host", "example.com"), ("Origin", "https://example.com")]
        ] == [403, 403]


def run_command(monkeypatch, *words, typed=""):
    monkeypatch.setattr(sys, "argv", ["troupe", *map(str, words)])
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    command.main()


def test_another_address_needs_a_key_or_a_flag(monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_command(monkeypatch, "serve", "unread", "--host", "0.0.0.0")
    assert "give --api-key" in capsys.readouterr().err


def test_chat_answers_a_prompt_or_each_line(monkeypatch, capsys, llama, llama_folder, tokenizer):
    expected = tokenizer.decode(chat_answer(llama, tokenizer, 9)[1]) + "\n"
    run_command(
        monkeypatch,
        "chat",
        llama_folder,
        "--prompt",
        "Hello",
        "--max-new-tokens",
        9,
        "--report",
        "report.json",
    )
    assert capsys.readouterr().out == expected
    assert json.loads(Path("report.json").read_text())["generated_tokens"] == 9
    run_command(
        monkeypatch,
        "chat",
        llama_folder,
        "--max-new-tokens",
        9,
        typed=f"Hello\n{'a' * 3000}\n/clear\nHello\n",
    )
    out, errors = capsys.readouterr()
    assert out == 2 * expected
    assert "leaves no room" in errors
