"""Who may use the page: whoever has the address that was printed, from the page itself.

The token travels in addresses and never in a cookie. A browser sends a cookie to every port of a
host, so also to any page that a step serves on loopback.
"""

import hmac
import secrets
import time

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HOST = "127.0.0.1"
TICKET_S = 60
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",  # under "no-referrer", a form would send `Origin: null`
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_USE_THE_ADDRESS = "open the whole address that git foundry inbox --web printed"


class Keys:
    """The token, and two lesser keys for places where the token must not be left."""

    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(32)
        self._ticket: tuple[str, float] | None = None

    def new_ticket(self) -> str:
        """Make a ticket that gets the token once. Any process can read a browser's arguments."""
        self._ticket = secrets.token_urlsafe(32), time.monotonic() + TICKET_S
        return self._ticket[0]

    def take_ticket(self, given: str) -> bool:
        if self._ticket is None or not _same(given, self._ticket[0]):
            return False
        deadline, self._ticket = self._ticket[1], None
        return time.monotonic() < deadline

    def download_key(self, path: str) -> str:
        """Make a key for one file only, since browsers store a download's address with the file."""
        return hmac.new(self.token.encode(), path.encode(), "sha256").hexdigest()


class OwnerOnly:
    """Checks every request, and adds the security headers to every response."""

    def __init__(self, app: ASGIApp, keys: Keys, port: int) -> None:
        self._app, self._keys, self._port = app, keys, port
        suffix = "" if port == 80 else f":{port}"
        self._hosts = (HOST + suffix, "localhost" + suffix)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._intercept(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _intercept(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host"), request.headers.get("origin")
        query, keys = request.query_params, self._keys
        only_reads = request.method in ("GET", "HEAD")
        if host not in self._hosts:
            return _refusal(
                f"this page answers only as {self._hosts[0]}",
                f"through SSH, forward the same port: ssh -L {self._port}:{HOST}:{self._port}",
            )
        if origin != f"http://{host}" and not (only_reads and origin is None):
            return _refusal("this request did not come from the inbox page", _USE_THE_ADDRESS)
        if _same(query.get("token", ""), keys.token):
            return None
        if only_reads and _same(query.get("key", ""), keys.download_key(request.scope["path"])):
            return None
        if only_reads and "ticket" in query:
            if keys.take_ticket(query["ticket"]):
                return RedirectResponse(f"/?token={keys.token}", 303)
            return _refusal("this link has been used, or is too old", _USE_THE_ADDRESS)
        return _refusal("the token is missing, or is that of an earlier start", _USE_THE_ADDRESS)


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def _refusal(message: str, hint: str) -> Response:
    return PlainTextResponse(f"error: {message}; nothing was done\nhint: {hint}\n", 403)
