"""Listening, health, and stopping."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket

import prometheus_client
import uvloop
from aiohttp import web

from tercel.errors import DeviceError, Error
from tercel.server.exchange import MAX_BODY_BYTES, Exchange
from tercel.server.gate import Gate, Policy, Route
from tercel.server.refusal import Refusal
from tercel.server.service import Service

_BACKLOG = 4096
_FAILING_SECONDS = 2  # for probes to see why, before the process ends


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise Error(f"cannot listen on {host} at port {port}: {error}") from error


def run(service: Service, listener: socket.socket, policy: Policy, drain_seconds: float) -> None:
    """Serves until a signal comes, or raises `DeviceError`."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    logging.getLogger("aiohttp.server").disabled = True  # it quotes the requests that it cannot parse
    gc.freeze()  # or each full collection would hold up every stream
    uvloop.run(_Server(service, policy).run(listener, drain_seconds))
    if failure := service.failure():
        raise DeviceError(f"the device has failed: {failure}")


class _Server:
    def __init__(self, service: Service, policy: Policy) -> None:
        self._service = service
        self._policy = policy
        probes = {
            "/health": Route("GET", self._health, is_open=True),
            "/metrics": Route("GET", self._metrics, is_open=True),
        }
        self._gate = Gate(service.routes() | probes, policy)
        self._stopping = asyncio.Event()

    async def run(self, listener: socket.socket, drain_seconds: float) -> None:
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        self._service.start(self._check_device)
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", r"/{path:[\s\S]*}", self._gate.handle)
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=120,
            shutdown_timeout=0.5,
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        host, port = listener.getsockname()[:2]
        self._policy.log(
            f"Serving {self._service.names[0]} at http://{f'[{host}]' if ':' in host else host}:{port}"
        )

        await self._stopping.wait()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._gate.idle.wait(), drain_seconds)
        self._service.abandon(Refusal("the server stopped before the answer was complete", status=503))
        if self._service.failure():
            await asyncio.sleep(_FAILING_SECONDS)
        await runner.cleanup()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT or self._stopping.is_set():
            self._gate.idle.set()
        self._stop("the server is stopping")

    def _check_device(self) -> None:
        if failure := self._service.failure():
            self._stop(f"the device has failed: {failure}")

    def _stop(self, why: str) -> None:
        self._gate.closed = why
        self._stopping.set()

    async def _health(self, exchange: Exchange) -> None:
        self._check_device()
        if self._gate.closed:
            raise Refusal(self._gate.closed, status=503)
        await exchange.reply({"status": "ok"})

    async def _metrics(self, exchange: Exchange) -> None:
        text = prometheus_client.generate_latest(self._service.registry)
        await exchange.reply(text, content_type="text/plain; version=0.0.4; charset=utf-8")
