"""The devices' routes that nginx passes here: for a message, for signatures, and to check in.

The SuperLink answers at once that it has no message, so a device would have to ask again and again
over its own network. The relay does that in its place, and answers as soon as there is one.
"""

import asyncio
import re
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Thread

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fade_flower.app.launch.check_ins import checking_in
from fade_flower.fleet.bundles import DIGEST
from fade_flower.fleet.folders import LOOPBACK, ServerFolder

PULL = "/v1/fleet/pull-messages"
# Flower's client gives up on a call after 5 seconds, and the network needs its share of those.
SECONDS_TO_HOLD = 2.5
# However many devices wait, the SuperLink is asked again at most so often in all.
LEAST_PAUSE, MOST_TRIES_A_SECOND = 0.1, 50
BACKLOG = 2048
OF_ONE_CONNECTION = {"host", "connection", "content-length", "content-encoding", "date", "server"}


class Relay:
    def __init__(self, server: ServerFolder, superlink: str) -> None:
        trust = ssl.create_default_context(cafile=server.authority)
        self.server, self.waiting = server, 0
        # The SuperLink hangs up after 5 seconds.
        self.link = httpx.AsyncClient(
            base_url=f"https://{superlink}",
            verify=trust,
            trust_env=False,
            timeout=None,
            limits=httpx.Limits(keepalive_expiry=4),
        )

    async def pull(self, request: Request) -> Response:
        self.waiting += 1
        try:
            answer = await self._first_message(request)
        except httpx.TransportError:
            return Response(status_code=httpx.codes.BAD_GATEWAY)
        finally:
            self.waiting -= 1
        headers = {k: v for k, v in answer.headers.items() if k not in OF_ONE_CONNECTION}
        return Response(answer.content, answer.status_code, headers)

    async def _first_message(self, request: Request) -> httpx.Response:
        headers = [(k, v) for k, v in request.headers.raw if k.decode() not in OF_ONE_CONNECTION]
        body, deadline = await request.body(), time.monotonic() + SECONDS_TO_HOLD
        while True:
            answer = await self.link.post(PULL, content=body, headers=headers)
            pause = max(LEAST_PAUSE, self.waiting / MOST_TRIES_A_SECOND)
            if answer.content or answer.is_error or time.monotonic() + pause > deadline:
                return answer
            await asyncio.sleep(pause)
            if await request.is_disconnected():  # A message that is pulled now would be lost.
                return answer

    def signatures(self, request: Request) -> Response:
        if re.fullmatch(DIGEST, digest := request.path_params["digest"]):
            with suppress(FileNotFoundError):
                return Response(self.server.signatures(digest).read_bytes())
        return Response(status_code=httpx.codes.NOT_FOUND)


@contextmanager
def relaying(server: ServerFolder, superlink: str) -> Iterator[str]:
    """Serve the routes on loopback, and yield their address."""
    relay = Relay(server, superlink)
    routes = (
        Route(PULL, relay.pull, methods=["POST"]),
        Route("/signatures/{digest}", relay.signatures),
    )
    with (
        checking_in(server) as more,
        socket.create_server((LOOPBACK, 0), backlog=BACKLOG) as listener,
    ):
        app = Starlette(routes=[*routes, *more])
        http = uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="critical"))
        (thread := Thread(target=http.run, args=([listener],), daemon=True)).start()
        try:
            yield f"{LOOPBACK}:{listener.getsockname()[1]}"
        finally:
            http.should_exit = http.force_exit = True
            thread.join()
