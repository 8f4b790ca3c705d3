"""The relay's routes on which devices report, and fetch the published model."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Lock, Thread

import httpx
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fade_flower.fleet import reports
from fade_flower.fleet.folders import ServerFolder
from fade_flower.fleet.publications import Published
from fade_flower.fleet.reports import (
    SECONDS_FOR_NEWS,
    SECONDS_FOR_READINGS,
    Answer,
    PieceRequest,
    Report,
    Reports,
)
from fade_flower.fleet.versions import REQUIREMENTS


class CheckIns:
    def __init__(self, server: ServerFolder) -> None:
        self.server, self.published = server, Published(server)
        self.packages = [each.name for each in REQUIREMENTS]
        self.saved, self.lock = Reports.read(server.status), Lock()
        self.latest, self.is_due = dict(self.saved.by_client), False

    def routes(self) -> list[Route]:
        return [self._route(reports.CHECK_IN, self._note), self._route(reports.PIECE, self._piece)]

    def _route(self, route: str, handle: Callable[[int, bytes], bytes]) -> Route:
        def answer(request: Request, body: bytes) -> Response:
            if (client := reports.caller(self.server, request.headers, route, body)) is None:
                return Response(status_code=httpx.codes.UNAUTHORIZED)
            try:
                return Response(handle(client, body))
            except ValidationError:
                return Response(status_code=httpx.codes.BAD_REQUEST)

        async def endpoint(request: Request) -> Response:
            # nginx has limited the body. A slow disk must not hold up the devices' messages.
            return await run_in_threadpool(answer, request, await request.body())

        return Route(route, endpoint, methods=["POST"])

    def _note(self, client: int, body: bytes) -> bytes:
        report, now = Report.model_validate_json(body), time.time()
        with self.lock:
            then, saved = self.saved.by_client.get(client, (0, report))
            self.is_due |= now - then > SECONDS_FOR_READINGS or saved.steady() != report.steady()
            self.latest[client] = now, report
        answer, offered = Answer(packages=self.packages), self.published.unchecked()
        if not offered or offered.sequence != report.sequence:
            answer.publication = self.published.signed().decode(errors="replace")
        return answer.model_dump_json().encode()

    def _piece(self, client: int, body: bytes) -> bytes:
        """Return nothing for a file that is not here. The device then says which is wrong."""
        asked = PieceRequest.model_validate_json(body)
        with suppress(OSError):
            return self.published.piece(asked.model, asked.file, asked.number)
        return b""

    def save(self) -> None:
        with self.lock:
            self.saved, self.is_due = Reports(by_client=dict(self.latest)), False
        self.saved.write(self.server.status)


@contextmanager
def checking_in(server: ServerFolder) -> Iterator[list[Route]]:
    """Yield the routes, and meanwhile keep the devices' reports in the server's folder."""
    check_ins, done = CheckIns(server), Event()

    def keep() -> None:
        while not done.wait(SECONDS_FOR_NEWS):
            if check_ins.is_due:
                check_ins.save()
        check_ins.save()

    (keeper := Thread(target=keep, daemon=True)).start()
    try:
        yield check_ins.routes()
    finally:
        done.set()
        keeper.join()
