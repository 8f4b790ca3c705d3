"""A fleet file: kinds of devices, and which clients are of each. `docs/energy.md` has its keys."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    model_validator,
)

from fade_flower.core.options.budgets import SHARE_TOLERANCE, Budget, parse_budget
from fade_flower.core.options.fields import Count, Number, explained
from fade_flower.core.options.sources import read_toml
from fade_flower.errors import FadeError, did_you_mean, unknown_choice
from fade_flower.federation.settings.choices import FLEETS

MAX_KINDS = 1000

Positive = Annotated[Number, Field(ge=1e-6, le=1e9)]
Chance = Annotated[Number, Field(ge=0, le=1)]
Memory = Annotated[
    Budget, PlainValidator(lambda text: parse_budget(str(text))), PlainSerializer(str)
]


class Table(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), extra="forbid", frozen=True
    )


class Profile(Table):
    """Says what one machine can do, and what it draws."""

    gflops: Positive
    """Sustained in training, at full frequency."""
    start_seconds: Annotated[Number, Field(ge=0, le=1e6)] = 0
    """So long passes from a job's arrival to its first step."""
    watts: Positive | None = None
    """The device draws this in training, at full frequency."""
    idle_watts: Annotated[Number, Field(ge=0)] | None = None
    mhz: Positive | None = None
    least_mhz: Positive | None = None
    power_exponent: Annotated[Number, Field(gt=1, le=10)] = 3
    """Zeta: power beyond idle grows as the frequency to this."""
    memory: Memory | None = None
    down_mbps: Positive | None = None
    up_mbps: Positive | None = None
    """This is the rate at full transmit power."""
    radio_watts: Positive | None = None
    """The most transmit power. None for a cable."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if (self.watts is None) != (self.idle_watts is None):
            raise ValueError("give both watts and idle-watts, or neither")
        if self.watts and self.watts <= (self.idle_watts or 0):
            raise ValueError("watts must be more than idle-watts")
        if self.least_mhz and self.least_mhz > (self.mhz or 0):
            raise ValueError("least-mhz needs mhz, and must not be more than it")
        return self


class Kind(Profile):
    down_mbps: Positive
    up_mbps: Positive
    share: Chance | None = None
    clients: tuple[Annotated[Count, Field(ge=0)], ...] = ()
    dropout: Chance = 0
    straggle: Chance = 0
    straggle_factor: Annotated[Number, Field(ge=1, le=1000)] = 3


def _with_likeness(table: object) -> object:
    """Return the table, with a shipped profile's keys in place of one like `like = "orin-nano"`."""
    if not isinstance(table, dict):
        raise ValueError("it should be a table of keys, such as gflops")
    own = {key.lower().replace("_", "-"): value for key, value in table.items()}
    if "like" not in own:
        return own
    like, boards = str(own.pop("like")).strip().lower(), [n for n in FLEETS if n != "mixed"]
    if like not in boards:
        raise ValueError(f"like: {unknown_choice(like, boards)}")
    return _tables(like)["kinds"][like] | own


class Fleet(Table):
    kinds: dict[str, Annotated[Kind, BeforeValidator(_with_likeness)]] = Field(
        min_length=1, max_length=MAX_KINDS
    )
    server: Annotated[Profile, BeforeValidator(_with_likeness)] | None = None

    @property
    def shares(self) -> list[float]:
        """Return each kind's share of the clients that no kind lists.

        If no share is given, kinds without a list tie.
        """
        kinds = self.kinds.values()
        if any(kind.share is not None for kind in kinds):
            return [kind.share or 0 for kind in kinds]
        return [float(not kind.clients) for kind in kinds]

    @model_validator(mode="after")
    def _agree(self) -> Self:
        given = [kind.share for kind in self.kinds.values() if kind.share is not None]
        if given and abs(sum(given) - 1) > SHARE_TOLERANCE:
            raise ValueError(f"the shares add up to {100 * sum(given):g}%, not 100%")
        owners: dict[int, str] = {}
        for name, kind in self.kinds.items():
            if given and kind.share is None and not kind.clients:
                raise ValueError(f"{name!r} needs a share, or a list of clients")
            for client in kind.clients:
                if owners.setdefault(client, name) != name:
                    raise ValueError(f"client {client} is both {owners[client]!r} and {name!r}")
        return self


def _tables(name: str) -> dict[str, Any]:
    shipped = Path(str(files("fade_flower_assets")), "fleets", f"{name}.toml")
    return read_toml(shipped if name in FLEETS else Path(name))


def read_fleet(name: str) -> Fleet:
    """Read a fleet, given a shipped one's name or a path."""
    try:
        return Fleet.model_validate(_tables(name))
    except FadeError as error:
        raise FadeError(f"fleet-file: {error} The shipped ones: {', '.join(FLEETS)}.") from None
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        table = Fleet if len(first["loc"]) == 1 else Kind if first["loc"][0] == "kinds" else Profile
        keys = [str(field.alias) for field in table.model_fields.values()]
        reason = f"no such key.{did_you_mean(str(first['loc'][-1]), [*keys, 'like'])}"
    else:
        reason = "it is missing." if first["type"] == "missing" else explained(first)
    raise FadeError(f"fleet-file: in {name}, {place and place + ': '}{reason}")
