"""What a request must pass before its body is parsed."""

import ipaddress
import secrets
import urllib.parse

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from troupe.server.responses import error_response

BODY_BYTES_MAX = 4 << 20


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def names_loopback(url: str) -> bool:
    try:
        return is_loopback(urllib.parse.urlsplit(url).hostname or "")
    except ValueError:
        return False


class Guard:
    """With no key, unless it `is_open`, it turns away what web pages send through a browser."""

    def __init__(self, app: ASGIApp, api_key: str | None, is_open: bool) -> None:
        self.app, self.api_key, self.is_open = app, api_key, is_open

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (objection := self.objection_to(scope)):
            return await error_response(*objection)(scope, receive, send)
        size = 0

        async def receive_within_bounds() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > BODY_BYTES_MAX:
                raise HTTPException(413, f"the body has more than {BODY_BYTES_MAX} bytes")
            return message

        return await self.app(scope, receive_within_bounds, send)

    def objection_to(self, scope: Scope) -> tuple[int, str, str | None] | None:
        headers = Headers(scope=scope)
        if self.api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = scheme.lower() == "bearer" and secrets.compare_digest(
                given.encode("latin-1"), self.api_key.encode()
            )
            return (
                None
                if is_right or scope["path"] == "/health"
                else (401, "the API key is missing or wrong", "invalid_api_key")
            )
        is_local = names_loopback(f"//{headers.get('host', 'localhost')}") and names_loopback(
            headers.get("origin", "//localhost")
        )
        return (
            None
            if is_local or self.is_open
            else (403, "with no API key, the server answers only to loopback's names", None)
        )
