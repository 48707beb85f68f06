"""The command `troupe`: `chat` and `serve` are here, and the rest is the C++ program."""

import argparse
import logging
import os
import pathlib
import signal
import sys
from typing import Any

from troupe.errors import Error, Refusal

JOB_FLAGS: dict[str, dict[str, Any]] = {
    "--devices": {"help": "in order, with optional caps: cuda:0,cuda:1@12GiB,cpu@512MiB"},
    "--devices-file": {"help": "a file that holds such a list, and is followed"},
    "--threads": {"type": int, "help": "for each host device"},
    "--precision": {"help": "fp32, tf32, bf16 or fp16"},
    "--quantize": {"choices": ["int8", "int4"], "help": "pack the matrices as they load"},
    "--adapter": {"help": "a folder of PEFT's"},
    "--max-context": {"type": int, "help": "the longest sequence, with its prompt"},
    "--max-sequences": {"type": int, "help": "how many run at once; 64 by default"},
    "--max-waiting": {"type": int, "help": "how many may wait beside those; 1,024 by default"},
    "--cache-tokens": {"type": int, "help": "the most that the pages hold"},
    "--batch-tokens": {"type": int, "help": "the most in one micro-batch"},
    "--no-prefix-cache": {"action": "store_const", "const": True, "help": "share no pages between prompts"},
    "--report": {"help": "write the plan and the measurements as JSON, at the end"},
    "--html": {"help": "write a page on where the time and the memory go"},
    "--trace": {"help": "write a trace for Perfetto"},
}
SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
    "--max-new-tokens": {"type": int},
    "--temperature": {"type": float, "help": "by default 0, for the likeliest token"},
    "--top-k": {"type": int},
    "--top-p": {"type": float},
    "--repetition-penalty": {"type": float},
    "--seed": {"type": int},
}


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("troupe")
    commands = parser.add_subparsers(dest="command")
    chat = commands.add_parser("chat", description="Talk to a Hugging Face model")
    chat.add_argument("--prompt", help="give one answer on stdout")
    chat.add_argument("--system", help="the system's message")
    serve = commands.add_parser("serve", description="Serve a Hugging Face model with OpenAI's API")
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument(
        "--api-key", default=os.environ.get("TROUPE_API_KEY"), help="by default $TROUPE_API_KEY"
    )
    serve.add_argument("--no-api-key", action="store_true", help="let anyone in who reaches the address")
    for command, flags in ((chat, SAMPLING_FLAGS | JOB_FLAGS), (serve, JOB_FLAGS)):
        command.add_argument("model", help="a repository, a folder, or an ONNX file beside its tokenizer")
        command.add_argument("--revision", help="of a repository")
        for flag, settings in flags.items():
            command.add_argument(flag, **settings)
    return parser.parse_args(words)


def given(arguments: argparse.Namespace, flags: dict[str, Any]) -> dict[str, Any]:
    names = (flag[2:].replace("-", "_") for flag in flags)
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def load_model(arguments: argparse.Namespace) -> Any:
    from troupe import text_models

    # There is nothing to keep yet, so Ctrl-C need not wait for the loading.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return text_models.load(arguments.model, arguments.revision, given(arguments, JOB_FLAGS))
    except TypeError as error:
        raise Refusal(str(error)) from error
    finally:
        signal.signal(signal.SIGINT, handler)


def run_chat(arguments: argparse.Namespace) -> None:
    from troupe import chat

    model = load_model(arguments)
    if not hasattr(model, "generator"):
        raise Refusal(f"{arguments.model} gives embeddings, and no text")
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    sampling = given(arguments, SAMPLING_FLAGS)
    if arguments.prompt is None:
        chat.converse(model, opening, sampling)
    else:
        chat.answer(model, [*opening, {"role": "user", "content": arguments.prompt}], sampling)
    model.job.close()


def run_server(arguments: argparse.Namespace) -> None:
    from troupe.server import running

    # Before the model is loaded, so that a bad address costs no time.
    with running.bind(
        arguments.host, arguments.port, bool(arguments.api_key or arguments.no_api_key)
    ) as listener:
        model = load_model(arguments)
        running.serve(model, arguments.model, listener, arguments.api_key, arguments.no_api_key)
    model.job.close()


def main() -> None:
    words = sys.argv[1:]
    if not words or words[0] not in ("chat", "serve"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which would be inherited.
        os.execv(pathlib.Path(__file__).with_name("troupe-program"), ["troupe", *words])
    arguments = parse_arguments(words)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("troupe: %(message)s"))
    logging.getLogger("troupe").addHandler(handler)
    logging.getLogger("troupe").setLevel(logging.INFO)
    try:
        (run_chat if arguments.command == "chat" else run_server)(arguments)
    except ModuleNotFoundError as error:
        print(f"troupe: {error}; install troupe with its extras, as 'troupe[torch,serve]'", file=sys.stderr)
        sys.exit(2)
    except Error as error:
        print(f"troupe: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refusal) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
