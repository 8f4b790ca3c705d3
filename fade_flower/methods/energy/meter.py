"""Reading a sensor over a stretch of work."""

import hashlib
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from flwr.app import ConfigRecord, Context, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable
from pydantic import BaseModel, Field, ValidationError

from fade_flower.core.hardware import pick_device
from fade_flower.core.options.values import plain_name
from fade_flower.methods.energy import sensors

RECORD, MAX_CHARACTERS = "energy", 1000


class Reading(BaseModel):
    source: Literal["INA3221", "INA238", "NVML", "RAPL"]
    sensor: str
    """The same for all processes that read one sensor."""
    began: float = Field(ge=0, lt=1e11)
    seconds: float = Field(ge=1e-9, lt=1e7)
    joules: float | None = Field(gt=0, lt=1e12)
    """This is None if the window was too short, or a read failed."""


@contextmanager
def measured(sensor: sensors.Sensor | None) -> Iterator[list[Reading]]:
    """Measure the block. Afterwards, the list holds the reading if there is a sensor."""
    readings: list[Reading] = []
    if sensor is None:
        yield readings
        return
    increments, totals, is_over = sensor.increments(), list[float](), threading.Event()

    def sample() -> None:
        with suppress(OSError):
            joules = next(increments)
            while not is_over.wait(sensor.seconds_between_samples):
                joules += next(increments)
            totals.append(joules + next(increments))

    began, start = time.time(), time.monotonic()
    (sampler := threading.Thread(target=sample, daemon=True)).start()
    try:
        yield readings
    finally:
        is_over.set()
        sampler.join()
    seconds = time.monotonic() - start
    is_sound = totals and totals[0] > 0 and seconds >= sensor.least_seconds
    facts = {"source": sensor.name, "sensor": _identity(sensor), "began": began, "seconds": seconds}
    readings.append(Reading.model_validate(facts | {"joules": totals[0] if is_sound else None}))


def _identity(sensor: sensors.Sensor) -> str:
    """Return a name for this machine's sensor.

    Containers on one machine have names of their own, but share the id of its boot.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot} {sensor.name} {sensor.part}".encode()).hexdigest()[:16]


def metered(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Add the node's reading to each reply, as a mod of the ClientApp."""
    if message.metadata.message_type == MessageType.QUERY:
        return call_next(message, context)
    device = pick_device("cpu" if plain_name(context.run_config.get("device")) == "cpu" else "auto")
    with measured(sensors.sensor_for(device)) as readings:
        reply = call_next(message, context)
    if readings and reply.has_content():
        reply.content[RECORD] = ConfigRecord({"json": readings[0].model_dump_json()})
    return reply


def reading_in(reply: Message) -> Reading | None:
    records = reply.content.config_records if reply.has_content() else {}
    text = records[RECORD].get("json") if RECORD in records else None
    with suppress(ValidationError):
        if isinstance(text, str) and len(text) < MAX_CHARACTERS:
            return Reading.model_validate_json(text)
    return None
