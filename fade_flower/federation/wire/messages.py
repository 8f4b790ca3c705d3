"""What travels between server and nodes: a JSON header, and flat arrays. Never a pickle."""

import re
from collections.abc import Iterable
from dataclasses import astuple
from functools import lru_cache
from typing import Annotated, Literal, Self, TypeVar, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.disks import Disk, DiskUse
from fade_flower.core.evaluation.accuracy import Score
from fade_flower.core.evaluation.attackers import AttackChoice
from fade_flower.core.evaluation.sizing import BATCH
from fade_flower.core.hardware import Gpu
from fade_flower.core.models.architecture import Tensors
from fade_flower.core.options.fields import interruptible
from fade_flower.core.options.values import MAX_CHANNELS
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.updates.sums import BadUpdate
from fade_flower.federation.data.duplicates import Duplicates
from fade_flower.federation.data.limits import MAX_CLASSES, MAX_IMAGES, MAX_PIXELS, Bucket
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.clashes import MOST_LEAST_GROUP
from fade_flower.federation.wire.arrays import Flat, unflatten
from fade_flower.federation.wire.frozen import FROZEN, LACKING, NAMES, PIECES, Cached, Named
from fade_flower.federation.wire.held_back import HELD_BACK
from fade_flower.federation.wire.layer_cache import Labels

HEADER, PREFIX, ARRAYS = "fade", "prefix", "arrays"
RESEND = "resend"
"""A reply with this record asks for the order again, with the layers that were left out."""
MAX_TEXT, MAX_NOTES = 2000, 8
MAX_HEADER = 2**26


def tidy(text: str) -> str:
    """Make text from a node safe for a log: one line, without terminal escapes."""
    printable = "".join(c if c.isprintable() else " " for c in text[:MAX_TEXT])
    return " ".join(printable.split())


Text = Annotated[str, AfterValidator(tidy)]


class Header(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


Side = Annotated[int, Field(ge=1, le=MAX_PIXELS)]


class Holdings(Header):
    """Describes a device's own images."""

    shape: tuple[Annotated[int, Field(ge=1, le=MAX_CHANNELS)], Side, Side]
    classes: tuple[Annotated[Text, Field(max_length=255)], ...] = Field(
        min_length=1, max_length=MAX_CLASSES
    )
    ranges: tuple[tuple[Bucket, Bucket], ...] = Field((), max_length=MAX_CLASSES)
    """Each class has the lowest and the highest bucket that its examples reach."""


class NodeInfo(Header):
    """Describes a node, in answer to a query."""

    partition_id: int = Field(ge=0)
    simulated_nodes: int | None = Field(ge=1)
    """How many nodes the simulation has. None for a device, which hosts only its own client."""
    device: Text
    memory_budget: int | None = Field(gt=0, lt=2**50)
    holdings: Holdings | None
    gpu: Gpu | None = None
    fixed_bytes: int = Field(0, ge=0, lt=2**50)
    """What a device's process takes without a job, as it has measured."""
    cached: Cached = frozenset()
    """The frozen arrays on a device's disk."""
    cache_bytes: int | None = Field(default=None, ge=0, lt=2**60)
    """The room there for them, and for all else that a job writes."""
    daily_writes: int | None = Field(default=None, ge=0, lt=2**60)
    has_idle_gpu: bool = False
    """It trains on its CPU, although the machine has a GPU."""
    least_group: int = Field(0, ge=0, le=MOST_LEAST_GROUP)
    """Its owner lets an update leave only hidden in a sum of so many. With 0, it may leave in the
    clear."""
    software: str = Field(default="", max_length=64)
    """A digest of a device's installed packages."""

    @property
    def disk(self) -> Disk | None:
        return None if self.cache_bytes is None else Disk(self.cache_bytes, self.daily_writes)


class StorePlace(Header):
    """Says where clients keep what they do not upload."""

    run: str = Field(pattern="^[0-9a-f]{32}$")
    """Unlike Flower's run id, it lasts across a resume."""
    folder: str
    """Simulated nodes use this folder. A device goes by its own `state-dir`."""


class TrainRequest(Header):
    """Asks a node for its work in one round."""

    settings: Settings
    spec: DataSpec
    blueprint: str = ""
    jobs: list[Job]
    store: StorePlace | None = None
    job_bytes: int = 0
    """The memory that a device's job is planned to take, or the most of any simulated one."""
    planned_bytes: dict[int, int] = {}
    """A simulated node gets the planned bytes of each of its clients' jobs."""
    cached: Labels = {}
    disk: DiskUse = DiskUse()
    """A device's job is planned to take this of its disk."""


class Report(Header):
    """Says how one client's job went."""

    samples: int = Field(gt=0, lt=2**32)
    loss: float = Field(gt=-1e39, lt=1e39)
    seconds: float = Field(0, ge=0, lt=1e9)
    peak_bytes: int = Field(0, ge=0, lt=2**50)
    """This is the peak of the whole process, with what it held on its GPU."""
    unclipped: float = Field(1, ge=0, le=1)
    """1 if its update was within the clipping norm."""


TrainingPath = Annotated[
    str, Field(pattern=r"^(reference|eager|cuda-graph|compiled)(\+bfloat16)?$")
]


class TrainReply(Header):
    """Says how a node's jobs went, and goes back with its sums."""

    server_round: int
    trained: dict[int, Report]
    failed: dict[int, Text]
    out_of_memory: set[int] = set()
    factors: dict[str, tuple[float, float]]
    """Each sum's scale and weight."""
    notes: list[Text] = Field([], max_length=MAX_NOTES)
    paths: set[TrainingPath] = set()
    """The node has trained by these paths."""
    work: str = Field("", max_length=64)
    """A device that hides its update sends a digest of what it was asked to do."""


HeldOut = Literal["validation", "test"]


class EvalRequest(Header):
    """Asks a node to score the model on its clients' held-out images."""

    settings: Settings
    spec: DataSpec
    blueprint: str = ""
    part: HeldOut
    samples: int
    batch: int
    """The most images at once. The node takes fewer if it is short of memory."""
    memory_plan: MemoryPlan = PLAIN
    image_bytes: int = 0
    """What the attack is planned to take for each image. 0 if that is not known."""
    nodes_at_once: int = 1
    """How many may be using the same machine's memory."""
    limit: int = 0
    """A device holds its GPU to this budget, as it does for a job."""
    starts: list[int] | None = None
    """Where simulated nodes share out the run's images: the first of each of this one's blocks."""
    clients: dict[int, int] = {}
    """Where each has a model of its own: the clients, and the last round of each."""
    attack: AttackChoice
    block: Annotated[int, Field(ge=1, le=BATCH)] = BATCH
    first: int = 0
    stop: int = MAX_IMAGES
    """A device's long test is asked for in parts: these are the places of this one's images."""
    by_class: bool = False
    """A device gives each class's score, and so its labels, only if this asks for them."""
    store: StorePlace | None = None


class EvalReply(Header):
    score: Score
    by_class: dict[Annotated[int, Field(ge=0, lt=MAX_CLASSES)], Score] = {}
    held: Annotated[int, Field(ge=0, le=MAX_IMAGES)] = 0
    """How many images a device has for the whole test."""
    duplicates: Duplicates = Duplicates()
    """These are the duplicates in a device's own data."""

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        parts = self.by_class.values()
        is_whole = not parts or sum(parts, Score()) == self.score
        if not (is_whole and all(map(_is_possible, (self.score, *parts)))):
            raise ValueError("its counts do not add up")
        if not all(0 <= count <= MAX_IMAGES for count in astuple(self.duplicates)):
            raise ValueError("it counts an impossible number of duplicates")
        return self


def _is_possible(score: Score) -> bool:
    under_pgd = score.robust + score.fooled_later
    is_ordered = 0 <= score.robust <= under_pgd <= score.clean <= score.samples <= MAX_IMAGES
    return is_ordered and 0 <= score.masked <= score.saturated <= score.clean


H = TypeVar("H", bound=Header)


@interruptible()
def pack(header: Header, frozen: Named | None = None, /, **groups: Flat) -> RecordDict:
    content = RecordDict({HEADER: ConfigRecord({"json": header.model_dump_json(by_alias=True)})})
    if frozen and frozen.names:
        groups[FROZEN], content[NAMES] = frozen.flat, ConfigRecord(dict(frozen.names))
        if frozen.piece_bytes:
            content[PIECES] = ConfigRecord({"bytes": frozen.piece_bytes})
    for name, flat in groups.items():
        content[name] = ArrayRecord(dict(flat.arrays))
        content.config_records[HEADER][name] = flat.layout
    return content


def read_header(content: RecordDict, kind: type[H]) -> H:
    record = content.config_records.get(HEADER, ConfigRecord())
    if sum(len(each) for each in record.values() if isinstance(each, str)) > MAX_HEADER:
        raise BadUpdate(f"its header is over the limit of {MAX_HEADER:,} characters")
    text = record.get("json")
    try:
        return cast(H, _parsed(kind, text if isinstance(text, str) else ""))
    except ValidationError as error:
        first = error.errors()[0]
        raise BadUpdate(f"its header is wrong at {first['loc']}: {first['msg']}") from None


@lru_cache(maxsize=1)
def _parsed(kind: type[Header], text: str) -> Header:
    """Parse a header, and remember the result.

    A header is often read twice in a row: to see where it goes, and then there.
    """
    return kind.model_validate_json(text)


def read_reply(reply: Message | None, kind: type[H]) -> H:
    if reply is None:
        raise BadUpdate("no reply in time")
    if reply.has_error():
        # Flower wraps the cause in Ray's traceback, and that in the name of its type.
        reason = (reply.error.reason or "no reason given").strip().removesuffix("'>")
        reason = reason.rpartition("occurred. Message: ")[2][-MAX_TEXT:]
        reason = re.sub(r"^<class '[\w.]*?(\w+)'>:<'", r"\1: ", reason)
        raise BadUpdate(tidy(reason.removeprefix("FadeError: ")))
    if LACKING in reply.content:
        raise BadUpdate("it asks again for frozen weights that it was sent")
    if HELD_BACK in reply.content:
        raise BadUpdate("it is held back by daily-writes")
    return read_header(reply.content, kind)


def layout_of(content: RecordDict, group: str) -> str:
    return str(content.config_records[HEADER].get(group, "{}"))


def read_tensors(content: RecordDict, group: str) -> Tensors:
    arrays = content.array_records.get(group, ArrayRecord())
    return unflatten(Flat(arrays, layout_of(content, group)))


def take_tensors(content: RecordDict, groups: Iterable[str] = (FROZEN, PREFIX, ARRAYS)) -> Tensors:
    """Return the message's tensors and empty it, so that its bytes live only as long as they do."""
    tensors = {name: t for group in groups for name, t in read_tensors(content, group).items()}
    for record in content.array_records.values():
        record.clear()
    return tensors
