"""The socket and the process."""

import logging
import signal
import socket

import uvicorn

from troupe.errors import Refusal
from troupe.server.app import make_app
from troupe.server.guards import is_loopback
from troupe.text_models import EmbeddingModel, LanguageModel


def bind(host: str, port: int, may_be_public: bool) -> socket.socket:
    """It does not listen yet, so a client that connects finds the model loaded."""
    if not is_loopback(host) and not may_be_public:
        raise Refusal(
            f"anyone who reaches {host or 'this machine'} could use the model; give --api-key, or "
            "--no-api-key to allow that"
        )
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise Refusal(f"cannot listen on {host}, port {port}: {error}") from error
    return listener


def serve(
    model: LanguageModel | EmbeddingModel,
    name: str,
    listener: socket.socket,
    api_key: str | None,
    is_open: bool,
) -> None:
    """Until SIGTERM or SIGINT, and then until the running requests have finished."""
    server = uvicorn.Server(
        uvicorn.Config(make_app(model, name, api_key, is_open), log_level="warning", lifespan="off")
    )
    # uvicorn raises the signal again at its end, which would leave the options' files unwritten.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    listener.listen()
    host, port = listener.getsockname()[:2]
    logging.getLogger("troupe").info(
        "serving %s on http://%s:%d/v1", name, f"[{host}]" if ":" in host else host, port
    )
    server.run([listener])
