"""Runs the app on uvicorn, with a shutdown that drops no request."""

import asyncio
import contextlib
import ctypes
import functools
import gc
import logging
import resource
import selectors
import signal
import socket
import struct
import sys
from collections.abc import Mapping
from time import monotonic
from types import FrameType
from typing import Any

import uvicorn

from rnnx.runtime.errors import InputError
from rnnx.runtime.serving.http.app import App
from rnnx.runtime.serving.http.body import Receive
from rnnx.runtime.serving.http.connection import Connection, Send

_log = logging.getLogger("rnnx")

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}

_BACKLOG = 2048
_SWEEP_SECONDS, _POLL_SECONDS = 0.25, 0.01
_IDLE_SECONDS = 75  # Most proxies keep a connection for less, so they are the ones to close it.
# After a signal, a handshake and a request that may be in transit get this long to arrive.
_HANDSHAKE_SECONDS, _GRACE_SECONDS = 0.05, 0.5
_SO_ATTACH_FILTER = 26
# A classic BPF program: load the TCP flags; if SYN is set, drop the packet; otherwise keep it.
_DROP_SYN = [(0x30, 0, 0, 13), (0x45, 0, 1, 0x02), (0x06, 0, 0, 0), (0x06, 0, 0, 0xFFFFFFFF)]


def listen(host: str, port: int, count: int = 1) -> list[socket.socket]:
    """Opens `count` sockets on one port. The kernel spreads the connections over them."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        create = functools.partial(socket.create_server, family=family, backlog=_BACKLOG)
        with create(address) as first:  # Fails if the port is in use.
            if count == 1:
                return [first.dup()]
            address = first.getsockname()
        return [create(address, reuse_port=True) for _ in range(count)]
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot listen on {host} port {port} ({error}); give another --host or --port"
        ) from error


def serve(app: App, listener: socket.socket, client_timeout: float) -> None:
    """Serves until SIGTERM or SIGINT, after tuning process-wide limits, the GIL and the GC."""
    with contextlib.suppress(ValueError, OSError):  # Idle clients must not exhaust descriptors.
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    # The engine's thread needs the GIL between runs, and would wait 5 ms for it.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    gc.set_threshold(10_000)  # Reference counting frees a request's objects without the collector.
    Server(app, client_timeout).run([listener])


class Server(uvicorn.Server):
    def __init__(self, app: App, client_timeout: float) -> None:
        self.app, self._client_timeout = app, client_timeout
        self._connections: set[Connection] = set()
        super().__init__(
            uvicorn.Config(
                self._answer,
                interface="asgi3",
                http=functools.partial(Connection, self._connections, app.memory),  # type: ignore[arg-type]
                ws="none",
                lifespan="off",
                backlog=_BACKLOG,
                log_config=None,
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                date_header=False,
                timeout_keep_alive=2 * _IDLE_SECONDS,  # The sweep closes idle connections first.
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._sweeper = asyncio.create_task(self._sweep())
        for listener in sockets or []:
            host, port = listener.getsockname()[:2]
            _log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        # `run_workers` blocks the signals. They may arrive once uvicorn's main loop has begun.
        asyncio.get_running_loop().call_soon(
            signal.pthread_sigmask, signal.SIG_UNBLOCK, STOP_SIGNALS
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("stopping, once the accepted requests are answered")
        self.app.stopping = True
        for listener in sockets or []:
            await _drain(listener, self._client_timeout)
        for server in self.servers:
            server.close()
        await asyncio.sleep(_POLL_SECONDS)  # The last accepted connections have yet to register.
        while self._connections:
            await asyncio.sleep(_POLL_SECONDS)
        await super().shutdown(sockets)
        self._sweeper.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Replaces uvicorn's handler, which re-raises the signal. A clean stop should exit 0."""
        if sig == signal.SIGINT:
            signal.signal(sig, signal.SIG_DFL)  # A second one stops the process at once.
        self.should_exit = True

    async def _answer(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        app = self.app
        answer = await app.respond(scope["path"], scope, receive)
        if scope["method"] == "HEAD":
            answer = answer[0], answer[1], b""
        await scope["state"]["connection"].reply(answer, send, app.stopping)

    async def _sweep(self) -> None:
        """Enforces the client timeouts periodically, which costs less than a timer a request."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now, connections = monotonic(), list(self._connections)
            idle_timeout = _GRACE_SECONDS if self.app.stopping else _IDLE_SECONDS
            for connection in connections:
                connection.check_pace(now, self._client_timeout, idle_timeout)
            for endpoint in self.app.endpoints:  # Another worker may answer the next scrape.
                endpoint.sequences.drop_idle()
                endpoint.meter.read_gauges()


async def _drain(listener: socket.socket, timeout: float) -> None:
    """Stops new handshakes, and waits for the event loop to accept the completed ones.

    Closing a listener resets the connections in its queue, whose clients have sent their requests.
    """
    if sys.platform == "linux":
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in _DROP_SYN))
        program = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(code))
        with contextlib.suppress(OSError):  # A sandbox may forbid it, which leaves a brief race.
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
    await asyncio.sleep(_HANDSHAKE_SECONDS)
    deadline = monotonic() + timeout
    with selectors.PollSelector() as queue:
        queue.register(listener, selectors.EVENT_READ)
        while queue.select(0) and monotonic() < deadline:
            await asyncio.sleep(0)
