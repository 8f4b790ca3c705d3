"""The code that a server sends its devices: what it is known by, and signatures on that."""

import base64
import hashlib
import io
import json
import tomllib
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
    load_ssh_public_key,
)

from fade_flower.errors import FadeError

DIGEST = "[0-9a-f]{64}"
# Flower's own limit is 10 MB.
MOST_BYTES, MOST_SIGNATURE_BYTES = 32 * 2**20, 2**16
PURPOSE = "fade-flower bundle "


@dataclass(frozen=True)
class Bundle:
    """This is all of Flower's bundle that a device uses, so it installs no dependency."""

    files: dict[str, bytes]
    client_app: str
    config: dict[str, Any]

    @classmethod
    def read(cls, content: bytes) -> Self:
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                entries = [each for each in archive.infolist() if not each.is_dir()]
                if sum(each.file_size for each in entries) > MOST_BYTES:
                    raise ValueError(f"it unpacks to more than {MOST_BYTES:,} bytes")
                files = {each.filename: archive.read(each) for each in entries}
            files.pop(".info/CONTENT")
            app = tomllib.loads(files.pop("pyproject.toml").decode())["tool"]["flwr"]["app"]
            if any(name.startswith("/") or ".." in name.split("/") for name in files):
                raise ValueError("a path leads out of it")
            return cls(files, str(app["components"]["clientapp"]), dict(app.get("config", {})))
        except (
            zipfile.BadZipFile,
            zlib.error,
            ValueError,
            LookupError,
            TypeError,
            RuntimeError,
        ) as e:
            raise FadeError(f"The run's bundle cannot be read: {e!r}") from None

    @property
    def digest(self) -> str:
        files = {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}
        whole = json.dumps([files, self.client_app, self.config], sort_keys=True, default=str)
        return hashlib.sha256(whole.encode()).hexdigest()

    def unpack(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def new_signing_key() -> bytes:
    key = Ed25519PrivateKey.generate()
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())


def read_signing_key(path: Path) -> Ed25519PrivateKey:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := load_ssh_private_key(path.read_bytes(), None), Ed25519PrivateKey):
            return key
    raise FadeError(f"{path} is not an Ed25519 key in OpenSSH's form, without a passphrase.")


def signer_of(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def public_key_of(signer: str) -> Ed25519PublicKey:
    with suppress(ValueError, UnsupportedAlgorithm):
        if isinstance(key := load_ssh_public_key(signer.encode()), Ed25519PublicKey):
            return key
    raise ValueError(f"{signer[:30]!r} is no public key. Write it like 'ssh-ed25519 AAAA...'")


def signature(key: Ed25519PrivateKey, digest: str, purpose: str = PURPOSE) -> bytes:
    """Return a line for a file of signatures. It holds for no other `purpose`."""
    return base64.b64encode(key.sign(f"{purpose}{digest}".encode())) + b"\n"


def is_signed(
    digest: str, signatures: bytes, signers: Iterable[str], purpose: str = PURPOSE
) -> bool:
    for key in map(public_key_of, signers):
        for line in signatures[:MOST_SIGNATURE_BYTES].split():
            with suppress(InvalidSignature, ValueError):
                key.verify(base64.b64decode(line), f"{purpose}{digest}".encode())
                return True
    return False
