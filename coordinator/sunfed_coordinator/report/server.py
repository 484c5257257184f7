"""Serves the live page and the metrics. It reads the store through connections of its own, and can change nothing."""

import errno
import io
import ipaddress
import json
import logging
import math
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from sunfed.errors import InputError
from sunfed.service.mqtt import is_loopback
from sunfed_coordinator.report import csv_tables, metrics, overview, page, page_data
from sunfed_coordinator.report.stored_fleet import StoredFleet, opened
from sunfed_coordinator.settings import USUAL_PAGE_PORT, PageSettings

logger = logging.getLogger(__name__)

Reader = Callable[[], AbstractContextManager[StoredFleet]]

MAX_CONNECTIONS = 32
PATIENCE_S = 20.0
SLOW_S, READING_SHARE = 0.5, 0.1  # an answer that takes longer gets about this share of the time
SCRIPT_TYPE = "text/javascript; charset=utf-8"
FRESH_HEADERS = {"Cache-Control": "no-store"}
# Its name has its version, so a browser may keep it.
PLOTLY_HEADERS = {"Cache-Control": "max-age=31536000, immutable", "Content-Encoding": "gzip"}


class _Server(socketserver.ThreadingTCPServer):
    """Not http.server's, which looks its own name up as it starts."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, settings: PageSettings, port: int, read: Reader) -> None:
        self.address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        self.names = {name.lower() for name in ("localhost", settings.host, *settings.names)}
        self.read = read
        self.reading = threading.Lock()  # one sheet at a time, so that viewers cannot crowd out the rounds
        self.slow_answers: dict[str, tuple[float, bytes]] = {}  # by path: until when it is given again
        self._places = threading.Semaphore(MAX_CONNECTIONS)
        super().__init__((settings.host, port), _Handler)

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


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = PATIENCE_S

    def do_GET(self) -> None:
        path, _, query = self.path.removeprefix("/").partition("?")
        if not self._is_addressed_rightly():
            self._refuse(HTTPStatus.FORBIDDEN, "Use this machine's address, or add that host name to page.names.")
        elif not path:
            self._answer("text/html; charset=utf-8", page.render("sunfed").encode())
        elif path == page.PLOTLY:
            self._answer(SCRIPT_TYPE, page.gzipped_plotly(), headers=PLOTLY_HEADERS)
        elif path in page.SCRIPTS:
            self._answer(SCRIPT_TYPE, page.script(path).encode())
        elif path in csv_tables.TABLES:
            self._send_table(path)
        elif path in ("metrics", "fleet.json", "node.json"):
            try:
                with self.server.reading:
                    body = self._recent(path, parse_qs(query).get("name", [""])[0])
            except InputError as error:
                return self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
            self._answer(metrics.CONTENT_TYPE if path == "metrics" else "application/json", body)
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")

    def log_message(self, *_: Any) -> None:
        """An open page asks every few seconds, which would fill the journal."""

    def _is_addressed_rightly(self) -> bool:
        """Any web site could point a name of its own at this machine, and so read the page."""
        try:
            host = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
            return host in self.server.names or bool(ipaddress.ip_address(host))
        except ValueError:
            return False

    def _recent(self, path: str, name: str) -> bytes:
        """A large fleet takes seconds to read, so that answer is given again for a while."""
        until_s, body = self.server.slow_answers.get(path, (-math.inf, b""))
        if time.monotonic() < until_s:
            return body
        began_s = time.thread_time()
        with self.server.read() as fleet:
            body = self._read(fleet, path, name)
        if (took_s := time.thread_time() - began_s) > SLOW_S and path != "node.json":
            self.server.slow_answers[path] = time.monotonic() + took_s / READING_SHARE, body
        return body

    def _read(self, fleet: StoredFleet, path: str, name: str) -> bytes:
        if path == "metrics":
            return metrics.exposition(overview.overview(fleet), fleet.totals_by_node)
        if path == "node.json":
            sheet = page_data.node(fleet.store, name, fleet.totals_of(name), fleet.timeline)
        else:
            sheet = page_data.fleet(fleet, overview.overview(fleet))
        return json.dumps(sheet, separators=(",", ":")).encode()

    def _send_table(self, name: str) -> None:
        with self.server.read() as fleet:
            self._answer("text/csv; charset=utf-8", None)
            with io.TextIOWrapper(self.connection.makefile("wb"), encoding="utf-8", newline="") as file:
                csv_tables.write_rows(file, csv_tables.TABLES[name](fleet))

    def _refuse(self, status: HTTPStatus, text: str) -> None:
        self._answer("text/plain; charset=utf-8", text.encode(), status)

    def _answer(
        self,
        content_type: str,
        body: bytes | None,
        status: HTTPStatus = HTTPStatus.OK,
        headers: Mapping[str, str] = FRESH_HEADERS,
    ) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("X-Content-Type-Options", "nosniff")
        for name, value in headers.items():
            self.send_header(name, value)
        if body is not None:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body or b"")


@contextmanager
def serving(settings: PageSettings, folder: Path, fleet_folder: Path | None = None) -> Iterator[str]:
    """Serve on a thread, and yield the page's address, which is empty if the page is turned off."""
    if not settings.enabled:
        yield ""
        return
    with _listen(settings, partial(opened, folder, fleet_folder)) as server:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        address = f"http://{host}:{server.server_address[1]}/"
        logger.info("The live page is at %s", address)
        if not is_loopback(settings.host):
            logger.warning("The page has no login: whoever can reach %s sees the fleet's names and figures", address)
        threading.Thread(target=server.serve_forever, name="page", daemon=True).start()
        try:
            yield address
        finally:
            server.shutdown()


def _listen(settings: PageSettings, read: Reader) -> _Server:
    port = USUAL_PAGE_PORT if settings.port is None else settings.port
    try:
        return _Server(settings, port, read)
    except (OSError, UnicodeError) as error:
        if settings.port is None and isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            logger.warning("Port %d is taken, so the page takes another. Set page.port to fix it", port)
            return _listen(settings.changed(port=0), read)
        raise InputError(
            f"page.host = {settings.host!r}, page.port = {port}: {error}. "
            "Give an address of this machine and a free port, or set page.enabled = false."
        ) from error
