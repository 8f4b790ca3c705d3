"""The signed word that tells a fleet's devices which model to use, and what its files hold."""

import hashlib
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from pydantic import BaseModel, Field, ValidationError

from fade_flower.core.files import only_writer, write_whole, writing
from fade_flower.errors import FadeError
from fade_flower.fleet import bundles, certificates, kit
from fade_flower.fleet.folders import ServerFolder
from fade_flower.fleet.versions import LEVEL

PURPOSE = "fade-flower publication "
FOLDER, FILE_NAME = "published", "publication"
# Each piece has a hash, so that a device writes nothing to its disk that was not signed.
PIECE_BYTES = 2**20
MOST_MODEL_BYTES, MOST_BYTES = 16 * 2**30, 3 * 2**20
MODEL_NAME = "[0-9]{1,9}-[0-9a-f]{8}"
FILE = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}(/[A-Za-z0-9][A-Za-z0-9._-]{0,99})?"


class File(BaseModel):
    size: int = Field(ge=0, le=MOST_MODEL_BYTES)
    pieces: list[str]

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            pieces = [*map(digest_of, iter(partial(file.read, PIECE_BYTES), b""))]
            return cls(size=file.tell(), pieces=pieces)


class Model(BaseModel):
    name: str = Field(pattern=f"^{MODEL_NAME}$")
    """The name is its number and the beginning of its hash. Its folder has the same."""
    level: int
    """A `fade predict` of this level can read it."""
    imports: list[str] = []
    """The packages that it needs beside a device's usual ones."""
    files: dict[Annotated[str, Field(pattern=f"^{FILE}$")], File]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


class Publication(BaseModel):
    fleet: str
    """The fingerprint of the authority's certificate, since one key may sign for two fleets."""
    sequence: int
    """A device never goes back to a lower one."""
    count: int
    """So many models have been published."""
    model: Model
    before: Model | None

    def signed(self, key: Ed25519PrivateKey) -> bytes:
        """Return a line with the signature, and then the JSON."""
        text = self.model_dump_json().encode()
        return bundles.signature(key, digest_of(text), PURPOSE) + text

    @classmethod
    def checked(cls, signed: bytes, signers: Iterable[str], authority: Path) -> Self:
        signature, _, text = signed.partition(b"\n")
        if not bundles.is_signed(digest_of(text), signature, signers, PURPOSE):
            raise FadeError("none of the signers has signed it")
        try:
            publication = cls.model_validate_json(text)
        except ValidationError:
            raise FadeError("a later version of fade-flower has made it") from None
        if publication.fleet != fingerprint(authority):
            raise FadeError("it was made for another fleet")
        return publication


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def fingerprint(authority: Path) -> str:
    return certificates.read_certificate(authority).fingerprint(SHA256()).hex()


def remove_models(folder: Path, *, but: Iterable[str]) -> None:
    for name in {each.name for each in folder.iterdir()} - {*but}:
        if re.fullmatch(MODEL_NAME, name):
            shutil.rmtree(folder / name)


class Published:
    """This is the part of the server's folder that holds the publication and its two models."""

    def __init__(self, server: ServerFolder) -> None:
        self.server, self.path = server, server.path / FOLDER
        self.file = self.path / FILE_NAME

    def signed(self) -> bytes:
        return self.file.read_bytes() if self.file.exists() else b""

    def unchecked(self) -> Publication | None:
        """Return what the server offers, for showing it. Only its signature makes it true."""
        try:
            return Publication.model_validate_json(self.signed().partition(b"\n")[2])
        except ValidationError:
            return None

    def piece(self, model: str, file: str, number: int) -> bytes:
        if not (re.fullmatch(MODEL_NAME, model) and re.fullmatch(FILE, file)):
            raise FileNotFoundError
        with (self.path / model / file).open("rb") as opened:
            opened.seek(number * PIECE_BYTES)
            return opened.read(PIECE_BYTES)

    def signing_key(self, named: Path | None) -> Ed25519PrivateKey:
        path = named.expanduser() if named else self.server.path.parent / kit.SIGNING_KEY
        if not path.exists():
            raise FadeError(
                f"{path} is not here, and devices take only a signed model. Work on the machine "
                f"that has the fleet's authority, and copy its server/{FOLDER} to the server. Or "
                "name another signer's key with --key."
            )
        signer = bundles.public_key_of(bundles.signer_of(key := bundles.read_signing_key(path)))
        if self.server.signers and signer not in map(bundles.public_key_of, self.server.signers):
            raise FadeError(
                f"{path} is not among the signers in {self.server.FILE_NAME}. Add it there and "
                f'in each device.toml:\n  "{bundles.signer_of(key)}"'
            )
        return key

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Yield an empty folder for `publish`. No other command changes anything meanwhile."""
        with only_writer(self.path, rival="`fade fleet publish`", patience=0):
            shutil.rmtree(draft := self.path / ".draft", ignore_errors=True)
            try:
                with writing(draft):
                    draft.mkdir()
                yield draft
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def last(self, key: Ed25519PrivateKey) -> Publication | None:
        """Return the publication, checked, since the next signature vouches for its models."""
        if not self.file.exists():
            return None
        signers = *self.server.signers, bundles.signer_of(key)
        try:
            return Publication.checked(self.signed(), signers, self.server.authority)
        except FadeError as error:
            raise FadeError(
                f"{self.file} is refused: {error}. Restore it, or delete it and publish anew."
            ) from None

    def publish(
        self, draft: Path, key: Ed25519PrivateKey, imports: Iterable[str] = ()
    ) -> Publication:
        """Make the files in `draft` the fleet's model. The same files again change nothing."""
        paths = sorted(each for each in draft.rglob("*") if each.is_file())
        if sum(each.stat().st_size for each in paths) > MOST_MODEL_BYTES:
            raise FadeError(f"A published model may take {MOST_MODEL_BYTES // 2**30} GiB at most.")
        files = {each.relative_to(draft).as_posix(): File.of(each) for each in paths}
        last = self.last(key)
        if last and last.model.files == files:
            model, before, count = last.model, last.before, last.count
        else:
            before, count = (last.model, last.count + 1) if last else (None, 1)
            name = f"{count}-{digest_of(repr(files).encode())[:8]}"
            model = Model(name=name, level=LEVEL, imports=list(imports), files=files)
        with writing(place := self.path / model.name):
            shutil.rmtree(place, ignore_errors=True)
            draft.rename(place)
        return self._announce(model, before, count, last, key)

    def roll_back(self, key: Ed25519PrivateKey) -> Publication:
        with self.drafting():
            if not (last := self.last(key)):
                raise FadeError(f"{self.server.path} has no published model.")
            if not last.before:
                raise FadeError(
                    f"No model is kept from before model {last.model.name}. To use an earlier "
                    "one, publish its run again."
                )
            return self._announce(last.before, None, last.count, last, key)

    def _announce(
        self,
        model: Model,
        before: Model | None,
        count: int,
        last: Publication | None,
        key: Ed25519PrivateKey,
    ) -> Publication:
        # The time, so that it also rises if this folder was lost or is an old copy.
        sequence = max(int(time.time()), last.sequence + 1 if last else 0)
        fleet = fingerprint(self.server.authority)
        new = Publication(fleet=fleet, sequence=sequence, count=count, model=model, before=before)
        write_whole(self.file, new.signed(key))
        remove_models(self.path, but=[each.name for each in (model, before) if each])
        return new
