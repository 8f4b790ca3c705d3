"""A device's calls beside Flower's: it tells the server how it is, and fetches published models."""

import logging
import ssl
import time
from contextlib import suppress
from threading import Event

import httpx
import psutil
from pydantic import BaseModel

from fade_flower.core.disks import SPARE_BYTES, free_space
from fade_flower.errors import FadeError
from fade_flower.federation.census import Census
from fade_flower.fleet import certificates, reports, versions
from fade_flower.fleet.device.models import Models
from fade_flower.fleet.folders import DeviceFolder
from fade_flower.fleet.proxies import exempt_loopback
from fade_flower.fleet.publications import MOST_BYTES, PIECE_BYTES
from fade_flower.fleet.reports import Answer, PieceRequest, Report

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CALLS, SECONDS_OF_SILENCE = 5.0, 30
# A refused model is tried again after a pause that doubles up to this, since a try may be dear.
MOST_SECONDS_AFTER_REFUSAL = 600


class Unanswered(Exception):
    """The server is away or does not know this key, which `fade join` itself reports."""


def keep_in_touch(device: DeviceFolder, stop: Event) -> None:
    """Check in with the server and follow its publications, until `stop` is set. Never raise."""
    said = ""
    while not stop.is_set():
        try:
            exempt_loopback(device.server)
            with httpx.Client(
                base_url=f"https://{device.address}",
                verify=ssl.create_default_context(cafile=device.authority),
                timeout=SECONDS_OF_SILENCE,
                limits=httpx.Limits(keepalive_expiry=SECONDS_OF_SILENCE),
            ) as http:
                contact = Contact(device, http, stop)
                while not stop.is_set():
                    contact.catch_up()
                    stop.wait(SECONDS_BETWEEN_CALLS)
        except Exception as error:
            if repr(error) != said:
                log.warning("Cannot check in with the server: %s", said := repr(error))
            stop.wait(SECONDS_OF_SILENCE)


class Contact:
    def __init__(self, device: DeviceFolder, http: httpx.Client, stop: Event) -> None:
        self.device, self.http, self.stop = device, http, stop
        self.key, self.models = certificates.read_key(device.key, ssh=True), Models(device)
        self.packages: list[str] = []
        self.of_publication = self.of_model = ""
        """Why the server's publication is refused, and why the accepted one's model is."""
        self.checked = ""
        """The model whose files this process has checked."""
        self.called = self.next_try = self.pause = 0.0

    def catch_up(self) -> None:
        """Check in, and put the published model in place. Tell the server at once what changed."""
        told = None
        with suppress(Unanswered):
            told = self._check_in()
        with suppress(Unanswered):
            self._install()  # Even without a server, a kill may have left only the last step.
            if told and told.steady() != self._report().steady():
                self._check_in()

    def _check_in(self) -> Report:
        self.called, report = time.monotonic(), self._report()
        try:
            answer = Answer.model_validate_json(self._call(reports.CHECK_IN, report, MOST_BYTES))
        except ValueError:
            raise Unanswered from None
        self.packages, refusal = answer.packages, ""
        if answer.publication:
            try:
                self.models.accept(answer.publication.encode())
                self.of_model, self.next_try, self.pause = "", 0, 0
            except FadeError as error:
                if (refusal := str(error)) != self.of_publication:
                    log.warning("The server's publication is refused: %s", refusal)
        self.of_publication = refusal
        return report

    def _install(self) -> None:
        if not (wanted := self.models.publication) or time.monotonic() < self.next_try:
            return
        if (name := wanted.model.name) == (old := self.models.in_place()) == self.checked:
            return
        try:
            self.models.install(wanted.model, self._fetch)
        except (FadeError, OSError) as error:
            if str(error) != self.of_model:
                log.warning("Model %s is refused: %s", name, error)
            self.pause = min(MOST_SECONDS_AFTER_REFUSAL, 2 * self.pause or SECONDS_BETWEEN_CALLS)
            self.of_model, self.next_try = str(error), time.monotonic() + self.pause
        else:
            self.of_model, self.checked = "", name
            if old != name:
                log.info("Model %s is in place, at %s", name, self.models.link)

    def _fetch(self, request: PieceRequest) -> bytes:
        """Return a piece. A long download still checks in, and ends if its model is withdrawn."""
        if time.monotonic() - self.called > SECONDS_BETWEEN_CALLS:
            self._check_in()
        if not self.models.publication or self.models.publication.model.name != request.model:
            raise Unanswered
        return self._call(reports.PIECE, request, PIECE_BYTES)

    def _call(self, route: str, message: BaseModel, most_bytes: int) -> bytes:
        """Return the answer, as far as `most_bytes` and a little more. Nothing is unpacked."""
        body, content = message.model_dump_json().encode(), bytearray()
        headers = reports.proof(self.device.client, self.key, route, body)
        with (
            suppress(httpx.HTTPError),
            self.http.stream("POST", route, content=body, headers=headers) as got,
        ):
            for chunk in got.raise_for_status().iter_raw():
                content += chunk
                if len(content) > most_bytes or self.stop.is_set():
                    break
            if not self.stop.is_set():
                return bytes(content)
        raise Unanswered

    def _report(self) -> Report:
        free, publication = free_space(self.device.state), self.models.publication
        return Report(
            version=versions.own_version()[: reports.MOST_WORD],
            level=versions.LEVEL,
            packages={n: versions.installed(n)[: reports.MOST_WORD] for n in self.packages},
            sequence=publication.sequence if publication else 0,
            model=self.models.in_place()[: reports.MOST_WORD],
            refusal=(self.of_publication or self.of_model)[: reports.MOST_REASON],
            census=Census.read(self.device.state),
            memory_limit_bytes=self.models.memory_limit or None,
            free_disk_bytes=free and free + SPARE_BYTES,
            celsius=temperature(),
        )


def temperature() -> float | None:
    """Return the hottest sensor's reading. One that is off may give 0, or -256 on a Jetson."""
    with suppress(Exception):  # Only Linux has them, and its drivers fail in many ways.
        readings = (
            each.current for chip in psutil.sensors_temperatures().values() for each in chip
        )
        return max((each for each in readings if each and -100 < each < 200), default=None)
    return None
