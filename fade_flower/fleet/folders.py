"""The two kinds of folder that a fleet's machines are given: the server's, and a device's."""

import ipaddress
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fade_flower.core.file_names import check_utf8
from fade_flower.core.limits import device_limit, hard_limit
from fade_flower.core.options import values
from fade_flower.core.options.budgets import parse_limit, parse_size
from fade_flower.core.options.fields import Count
from fade_flower.core.options.sources import read_toml, with_plain_keys
from fade_flower.errors import FadeError, did_you_mean
from fade_flower.federation.settings.clashes import LEAST_GROUP, MOST_LEAST_GROUP
from fade_flower.federation.settings.device_disk import CACHE_SIZE, DAILY_WRITES, daily_bytes
from fade_flower.fleet.bundles import DIGEST, public_key_of

MAX_DEVICES = 10_000
LOOPBACK = "127.0.0.1"


def host(text: object) -> str:
    word = str(text).strip().lower().removeprefix("[").removesuffix("]").removesuffix(".")
    try:
        return str(ipaddress.ip_address(word))
    except ValueError:
        labels = word.split(".")
    is_name = all(re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", each) for each in labels)
    if not is_name or labels[-1].isdigit() or len(word) > 253:
        raise ValueError(
            f"{text!r} is neither a host's name nor an IP address. Give it without https:// "
            "and without the port"
        )
    return word


def address_of(name: str, port: int) -> str:
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"


def checked_budget(text: object) -> str:
    if not values.is_auto(text):
        parse_size(str(text))
    return str(text)


def limit_for(memory_limit: str, memory_budget: str) -> int:
    """Return a device's limit in bytes, or 0 if a budget is all that anyone has set."""
    own = None if values.is_auto(memory_limit) else parse_size(memory_limit).size
    return device_limit(own) if own or hard_limit() or values.is_auto(memory_budget) else 0


def _checked_cache_size(text: object) -> str:
    parse_limit(text)
    return str(text)


def _checked_daily_writes(text: object) -> str:
    daily_bytes(str(text))
    return str(text)


def _signers(text: object) -> list[str]:
    signers = [line.strip() for line in str(text).splitlines() if line.strip()]
    for signer in signers:
        public_key_of(signer)
    return signers


def _digests(text: object) -> list[str]:
    for word in (words := str(text).lower().replace(",", " ").split()):
        if not re.fullmatch(DIGEST, word):
            raise ValueError(f"{word!r} is no whole hash. `fade fleet hash` prints one")
    return words


def _floor(value: object) -> int:
    if (size := values.whole_number(value)) and not LEAST_GROUP <= size <= MOST_LEAST_GROUP:
        raise ValueError(f"choose 0, or from {LEAST_GROUP} to {MOST_LEAST_GROUP}, not {size}")
    return size


def _read(file: Path) -> dict[str, object]:
    """Return a TOML file's values, with each list turned into its lines."""
    pairs = read_toml(file).items()
    lines = {k: "\n".join(map(str, v)) if isinstance(v, list) else v for k, v in pairs}
    return with_plain_keys(lines, file)


Host = Annotated[str, BeforeValidator(host)]
Port = Annotated[Count, Field(ge=1, le=65_535)]


class _Folder(BaseModel):
    """A folder's fields, but for `path`, are the keys of its TOML file."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), extra="forbid", frozen=True
    )
    FILE_NAME: ClassVar[str]

    path: Path
    server: Host
    port: Port
    signers: Annotated[tuple[str, ...], BeforeValidator(_signers)] = ()

    @classmethod
    def read(cls, path: Path, changes: dict[str, Any] | None = None) -> Self:
        file = (path := path.expanduser().resolve()) / cls.FILE_NAME
        check_utf8(path, "The folder")
        if not file.is_file():
            raise FadeError(
                f"{path} has no {cls.FILE_NAME}. Name the {file.stem}'s folder that "
                "`fade fleet init` made."
            )
        try:
            return cls.model_validate({**_read(file), **(changes or {}), "path": path})
        except ValidationError as error:
            first = error.errors()[0]
            key, reason = str(first["loc"][0]), first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                keys = (str(field.alias) for field in cls.model_fields.values())
                raise FadeError(f"{file} has no {key!r}.{did_you_mean(key, keys)}") from None
            source = "--" if key in (changes or {}) else f"{file}: "
            raise FadeError(f"{source}{key}: {reason}.") from None

    @property
    def address(self) -> str:
        return address_of(self.server, self.port)

    @property
    def authority(self) -> Path:
        return self.path / "ca.crt"


class ServerFolder(_Folder):
    FILE_NAME = "server.toml"

    listen: Host
    key_holder: Annotated[tuple[str, ...], BeforeValidator(lambda v: shlex.split(str(v)))] = ()

    @classmethod
    def find(cls, path: Path) -> Self:
        """Read the server's folder, given that or the fleet's folder that holds it."""
        path = path.expanduser()
        return cls.read(path / "server" if (path / "server").is_dir() else path)

    def defaults(self) -> dict[str, object]:
        """Return a new run's defaults: the devices hold the images, and are the clients."""
        if not (clients := self.clients()):
            raise FadeError(f"{self.path} lets no device in. Run `fade fleet add`.")
        return {"dataset": "folder", "num-clients": max(clients) + 1}

    @property
    def key(self) -> Path:
        return self.path / "server.key"

    @property
    def certificate(self) -> Path:
        return self.path / "server.crt"

    def check_key_holder(self) -> None:
        """Raise FadeError if no key holder is set, which a run with encryption needs."""
        if not self.key_holder:
            raise FadeError(
                "encryption: it needs a key holder on another machine, since beside the server it "
                "would hide nothing. Move the fleet's folder key-holder there, and set this in "
                f"{self.path / self.FILE_NAME}:\n"
                '  key-holder = "ssh HOST fade fleet hold-key FOLDER"'
            )

    @property
    def status(self) -> Path:
        return self.path / "status"

    def signatures(self, digest: str) -> Path:
        return self.path / "signatures" / digest

    def public_key(self, client: int) -> Path:
        return self.path / "devices" / f"{client}.pub"

    def clients(self) -> list[int]:
        """Return the clients whose keys are let in."""
        stems = (file.stem for file in (self.path / "devices").glob("*.pub"))
        return sorted(int(stem) for stem in stems if re.fullmatch(r"0|[1-9][0-9]{0,5}", stem))


class DeviceFolder(_Folder):
    FILE_NAME = "device.toml"

    client: Count = Field(ge=0, lt=MAX_DEVICES)
    data_dir: str = "data"
    state_dir: str = "state"
    memory_limit: Annotated[str, BeforeValidator(checked_budget)] = values.AUTO
    memory_budget: Annotated[str, BeforeValidator(checked_budget)] = values.AUTO
    cache_size: Annotated[str, BeforeValidator(_checked_cache_size)] = CACHE_SIZE
    daily_writes: Annotated[str, BeforeValidator(_checked_daily_writes)] = DAILY_WRITES
    bundles: Annotated[tuple[str, ...], BeforeValidator(_digests)] = ()
    least_group: Annotated[int, BeforeValidator(_floor)] = 0

    @property
    def key(self) -> Path:
        return self.path / "device.key"

    @property
    def certificate(self) -> Path:
        return self.key.with_suffix(".crt")

    def check_protections(self) -> None:
        """Raise FadeError if its owner approves no code, or asks for what it cannot keep to."""
        if not (self.signers or self.bundles):
            raise FadeError(
                f"{self.path / self.FILE_NAME} has neither signers nor bundles, and a device runs "
                "only code that one of them approves. On the machine that has the fleet's "
                "authority, run `fade fleet sign FLEET`. Then put the line of signers that it "
                "prints into this file."
            )
        if self.least_group and not self.certificate.exists():
            raise FadeError(
                f"least-group: it needs {self.certificate}. Revoke this device, and add it again "
                "on the machine that has the fleet's authority."
            )

    @property
    def data(self) -> Path:
        return self.path / Path(self.data_dir).expanduser()

    @property
    def state(self) -> Path:
        return self.path / Path(self.state_dir).expanduser()

    def limit_bytes(self) -> int:
        """Return the memory that all of this device's processes may take together.

        It is 0 if a budget is all that anyone has set.
        """
        return limit_for(self.memory_limit, self.memory_budget)

    def node_config(self) -> dict[str, int | str]:
        config: dict[str, int | str] = {
            "partition-id": self.client,
            "data-dir": str(self.data),
            "state-dir": str(self.state),
            "memory-budget": self.memory_budget,
            "cache-size": self.cache_size,
            "daily-writes": self.daily_writes,
        }
        config |= {"credentials": str(self.key)} if self.certificate.exists() else {}
        return config | ({"least-group": self.least_group} if self.least_group else {})
