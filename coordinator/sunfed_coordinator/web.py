"""The small HTTP server under the live page and the page for labelling."""

import errno
import ipaddress
import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, ClassVar, TypeVar
from urllib.parse import urlsplit

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 32
PATIENCE_S = 20.0
PAGE_TYPE, SCRIPT_TYPE = "text/html; charset=utf-8", "text/javascript; charset=utf-8"


class Server(socketserver.ThreadingTCPServer):
    """Not http.server's, which looks its own name up as it starts."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int, handler: type["Handler"], names: Iterable[str] = ()) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.names = {name.lower() for name in ("localhost", host, *names)}
        self._places = threading.Semaphore(MAX_CONNECTIONS)
        super().__init__((host, port), handler)
        self.address = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}/"

    @contextmanager
    def on_a_thread(self) -> Iterator[None]:
        threading.Thread(target=self.serve_forever, name="page", daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with suppress(ConnectionError, TimeoutError):  # the viewer left
                super().finish_request(request, client_address)
        finally:
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.exception("The page failed")


class Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = PATIENCE_S
    HEADERS: ClassVar[Mapping[str, str]] = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}

    def log_message(self, *_: Any) -> None:
        """An open page asks every few seconds, which would fill the journal."""

    def is_addressed_rightly(self) -> bool:
        """Any web site could point a name of its own at this machine, and so read the page."""
        try:
            host = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
            return host in self.server.names or bool(ipaddress.ip_address(host))
        except ValueError:
            return False

    def refuse(self, status: HTTPStatus, text: str) -> None:
        self.answer("text/plain; charset=utf-8", text.encode(errors="backslashreplace"), status)

    def answer(
        self,
        content_type: str,
        body: bytes | None,
        status: HTTPStatus = HTTPStatus.OK,
        headers: Mapping[str, str] = {},
    ) -> None:
        self.send_response(status)
        for name, value in {"Content-Type": content_type, **self.HEADERS, **headers}.items():
            self.send_header(name, value)
        if body is not None:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body or b"")


ServerT = TypeVar("ServerT", bound=Server)


def listen(make: Callable[[int], ServerT], port: int | None, usual_port: int, setting: str) -> ServerT:
    """Only if no port was asked for may a free one stand in for the usual."""
    try:
        return make(usual_port if port is None else port)
    except OSError as error:
        if port is not None or error.errno != errno.EADDRINUSE:
            raise
    logger.warning("Port %d is taken, so the page takes another. Set %s to fix it", usual_port, setting)
    return make(0)
