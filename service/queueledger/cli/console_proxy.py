"""The console on loopback, for an API that a browser cannot reach or sign in to.

Whoever uses it acts as the user. So it serves only that user's own processes, only under its own
address, which stops DNS rebinding, and only a browser that has opened its one-time link.
"""

import hmac
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import msgspec

from queueledger.cli.local_peer import peer_uid
from queueledger.cli.routes import Route, detail_of
from queueledger.domain.errors import QueueledgerError

_HOST = "127.0.0.1"
_SESSION = "/console/session"
_LINK_SECONDS = 300
_RENEW_SECONDS = 60
# The second is the answer to a Login that is older than the last edit of its policy.
_NEEDS_NEW_LOGIN = HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS
_OWN_HEADERS = {"connection", "transfer-encoding", "set-cookie", "date", "server", "audit-id"}


class _RemoteSession:
    """Our session in the service's console. It rests on a Login, so it is renewed as it is used."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._lock = threading.Lock()
        self._logins: list[ExitStack] = []
        self._cookie, self._renew_at = "", 0.0

    def cookie(self) -> str:
        with self._lock:
            # Not the monotonic clock, which stops while a laptop sleeps.
            if time.time() >= self._renew_at:
                self._renew()
            return self._cookie

    def expire(self) -> None:
        self._renew_at = 0

    def close(self, keep: int = 0) -> None:
        while len(self._logins) > keep:
            self._logins.pop(0).close()

    def _renew(self) -> None:
        with ExitStack() as login:
            token = login.enter_context(self._route.token())
            with self._route.send("POST", _SESSION, token) as response:
                if not response.is_success:
                    raise QueueledgerError(detail_of(response))
                self._cookie = response.headers["Set-Cookie"].partition(";")[0]
            self._logins.append(login.pop_all())
        self._renew_at = time.time() + _RENEW_SECONDS
        self.close(keep=2)  # A page may still be loading with the one before.


class ConsoleProxy(ThreadingHTTPServer):
    """`announce` is given each sign-in link: the first, and a new one after signing out."""

    def __init__(self, route: Route, port: int, announce: Callable[[str], None]) -> None:
        self.route, self.remote = route, _RemoteSession(route)
        self._announce = announce
        self._lock = threading.Lock()
        self._link, self._link_expiry, self._session = "", 0.0, ""
        try:
            super().__init__((_HOST, port), _Handler)
        except OSError as error:
            raise QueueledgerError(
                f"cannot listen on {_HOST}:{port} ({error.strerror}); choose another with --port"
            ) from None
        # Browsers share cookies among a host's ports.
        self.cookie_name = f"queueledger_{self.server_port}"

    def server_close(self) -> None:
        super().server_close()
        self.remote.close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Another user's port on this host is sent our cookie too, so the cookie is not enough."""
        if sys.platform == "linux":
            return peer_uid(request, 1) in (os.geteuid(), 0)
        return True

    def sign_out(self) -> None:
        with self._lock:
            self._session, self._link = "", secrets.token_urlsafe(32)
            self._link_expiry = time.time() + _LINK_SECONDS
            self._announce(f"http://{_HOST}:{self.server_port}/console/sign-in#{self._link}")

    def sign_in(self, link: str) -> str | None:
        with self._lock:
            if time.time() > self._link_expiry or not _is_secret(link, self._link):
                return None
            self._link, self._session = "", secrets.token_urlsafe(32)
            return self._session

    def is_session(self, secret: str) -> bool:
        return _is_secret(secret, self._session)


class _Handler(BaseHTTPRequestHandler):
    server: ConsoleProxy
    # So that a download that breaks off is not taken for complete.
    protocol_version = "HTTP/1.1"

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        host = self.headers.get("Host", "")
        # Any port, since `ssh -L` may forward another. A sign-in is a same-origin script.
        if host.rpartition(":")[0] in (_HOST, "localhost") and (
            self.headers.get("Origin", f"http://{host}") == f"http://{host}"
        ):
            return True
        self._answer(HTTPStatus.FORBIDDEN, "use the link that `queueledger console` printed")
        return False

    def do_POST(self) -> None:
        link = self.headers.get("Authorization", "").removeprefix("Link ")
        if self.path == _SESSION and (secret := self.server.sign_in(link)):
            cookie = f"{self.server.cookie_name}={secret}; Path=/console; HttpOnly; SameSite=Strict"
            self._answer(HTTPStatus.OK, "signed in", {"Set-Cookie": cookie})
        else:
            detail = "Only a new link signs you in here. Run `queueledger console` again."
            self._answer(HTTPStatus.UNAUTHORIZED, detail)

    def do_DELETE(self) -> None:
        if self.path == _SESSION and self._is_signed_in():
            self.server.sign_out()
        self._answer(HTTPStatus.OK, "signed out")

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path in ("/", "/console"):
            return self._answer(HTTPStatus.FOUND, "", {"Location": "/console/"})
        # Anything else could lead to other paths of the API server, with the user's rights.
        if not path.startswith("/console/") or any(each in path for each in ("..", "%", "\\")):
            return self._answer(HTTPStatus.NOT_FOUND, "the console has no such page")
        self._has_begun = False
        try:
            with suppress(ConnectionError):
                self._forward()
        except QueueledgerError as error:
            self.close_connection = True
            if not self._has_begun:
                self._answer(HTTPStatus.BAD_GATEWAY, str(error))
        return None

    def _forward(self) -> None:
        headers = {"Accept-Encoding": "identity"}
        headers |= {name: self.headers[name] for name in ["If-None-Match"] if name in self.headers}
        if is_signed_in := self._is_signed_in():
            headers["Cookie"] = self.server.remote.cookie()
        with self.server.route.send("GET", self.path, None, headers=headers) as response:
            if is_signed_in and response.status_code in _NEEDS_NEW_LOGIN:
                self.server.remote.expire()
            self._has_begun = True
            self.send_response(response.status_code)
            for name, value in response.headers.multi_items():
                if name not in (*_OWN_HEADERS, "content-length", "content-encoding"):
                    self.send_header(name, value)
            if response.status_code == HTTPStatus.NOT_MODIFIED:
                return self.end_headers()
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for chunk in filter(None, response.iter_bytes()):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")
        return None

    def _is_signed_in(self) -> bool:
        # Not SimpleCookie, which gives up at any other program's cookie that it dislikes.
        pairs = (each.strip().partition("=") for each in self.headers.get("Cookie", "").split(";"))
        return any(
            name == self.server.cookie_name and self.server.is_session(value)
            for name, _, value in pairs
        )

    def _answer(self, status: int, detail: str, headers: Mapping[str, str] | None = None) -> None:
        body = msgspec.json.encode({"detail": detail})
        self.send_response(status)
        # Closing also discards a body that was not read.
        own = {"Content-Type": "application/json", "Connection": "close"}
        for name, value in {**own, "Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal is for the links."""


def _is_secret(given: str, secret: str) -> bool:
    return bool(secret) and hmac.compare_digest(given.encode(), secret.encode())
