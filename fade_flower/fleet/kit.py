"""Making a fleet's folders, and adding and revoking its devices. No key is ever overwritten."""

import ipaddress
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock

from fade_flower.core.files import check_unused, write_whole, writing
from fade_flower.errors import FadeError
from fade_flower.federation.wire.names import name_of
from fade_flower.fleet import bundles, certificates
from fade_flower.fleet.folders import LOOPBACK, MAX_DEVICES, DeviceFolder, ServerFolder, host
from fade_flower.methods.privacy.credentials import KEY_HOLDER

SERVER_FILE = """\
# Where devices find the server. New devices are given these two.
server = "{server}"
port = {port}
# The address of this machine on which they are served.
listen = "{listen}"
# Who signs the code. New devices are given this, and a run is refused here if it is not signed.
signers = {signers}
# `encryption` needs this: the command that starts the key holder on another machine,
# such as "ssh HOST fade fleet hold-key FOLDER".
key-holder = ""
"""
DEVICE_FILE = """\
# This device's number. The server takes no other from this key.
client = {client}
server = "{server}"
port = {port}
# Its images, a folder for each class. Relative paths start at this file.
data-dir = "data"
# Where it may write.
state-dir = "state"
# The memory of all its processes together: a size such as "600MiB", or "auto", which is the limit
# of its container or service, or else three quarters of what is free.
memory-limit = "auto"
# The part of that which training may take: a size, or "auto" for all that the runtime leaves.
memory-budget = "auto"
# Disk for frozen weights, and for what a job cannot hold in memory: a size, or 0.
cache-size = "2GiB"
# The most that jobs write in 24 hours. This suits an SD card. On an SSD: more, or "unlimited".
daily-writes = "10GB"
# It runs only code that one of these keys has signed, or that has one of these hashes.
signers = {signers}
bundles = []
# With 3 or more, its update leaves only masked or encrypted, for a sum of so many devices.
least-group = 0
"""
AUTHORITY, KEY_HOLDER_KEY = "authority", Path("key-holder", "holder.key")
SIGNING_KEY = Path(AUTHORITY, "signing.key")


def create(target: Path, names: list[str], port: int, devices: int) -> None:
    """Make a fleet's folders. All of them appear, or none."""
    hosts = _hosts(names)
    check_unused(target)
    with _drafting(target) as draft:
        authority, server = _private_folder(draft / AUTHORITY), _private_folder(draft / "server")
        authority_key = certificates.new_key()
        _write_private(authority / "ca.key", certificates.tls_form(authority_key))
        (server / "ca.crt").write_bytes(certificates.authority_certificate(authority_key))
        _write_private(server / "server.key", certificates.tls_form(certificates.new_key()))
        _write_private(draft / SIGNING_KEY, bundles.new_signing_key())
        signers = json.dumps([bundles.signer_of(bundles.read_signing_key(draft / SIGNING_KEY))])
        text = SERVER_FILE.format(
            server=hosts[0], port=port, listen=_listen_on(hosts), signers=signers
        )
        (server / ServerFolder.FILE_NAME).write_text(text)
        for name in ("devices", "signatures", "status"):
            (server / name).mkdir()
        certify(draft, hosts)
        folder = ServerFolder.read(server)
        holder = _private_folder(draft / KEY_HOLDER_KEY.parent) / KEY_HOLDER_KEY.name
        _write_member(holder, certificates.new_key(), KEY_HOLDER, folder)
        for client in range(devices):
            _issue(folder, client)


def certify(fleet: Path, names: list[str]) -> None:
    """Make a new certificate for the server's key, which devices trust as they did the old."""
    server = ServerFolder.find(fleet)
    # The server's own processes reach the SuperLink on loopback.
    hosts = list(dict.fromkeys([*_hosts(names), server.server, LOOPBACK]))
    certificate = certificates.server_certificate(
        certificates.read_key(server.key),
        hosts,
        certificates.read_certificate(server.authority),
        certificates.read_key(_authority_key(server)),
    )
    write_whole(server.certificate, certificate)


def sign(fleet: Path, digest: str, key: Path | None = None) -> str:
    """Add a signature of this bundle to the server's folder, and return the signer."""
    server = ServerFolder.find(fleet)
    if not (key := key or server.path.parent / SIGNING_KEY).exists():
        raise FadeError(
            f"{key} is not here. Sign on the machine that has the fleet's authority, and copy "
            f"{server.signatures(digest).parent} from there. Or make a key with "
            "`ssh-keygen -t ed25519 -N '' -f FILE`, and name it with --key."
        )
    signer, file = bundles.read_signing_key(key), server.signatures(digest)
    with writing(file):
        file.parent.mkdir(exist_ok=True)
    lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
    write_whole(file, b"".join(dict.fromkeys([*lines, bundles.signature(signer, digest)])))
    return bundles.signer_of(signer)


def add(fleet: Path, client: int | None = None) -> Path:
    """Make a device's folder, by default under a number that no device has had."""
    server = ServerFolder.find(fleet)
    with FileLock(server.path / ".lock"):
        if client is None:
            revoked = (file.name.partition(".")[0] for file in server.path.glob("revoked/*.pub"))
            client = 1 + max([-1, *server.clients(), *map(int, filter(str.isdecimal, revoked))])
        if client >= MAX_DEVICES:
            raise FadeError(f"A fleet's clients are numbered below {MAX_DEVICES:,}.")
        if server.public_key(client).exists():
            raise FadeError(
                f"Client {client} has a key, which is never overwritten. Revoke it first."
            )
        return _issue(server, client)


def revoke(fleet: Path, client: int) -> None:
    """Set a device's key aside, and its folder if that is still here. Nothing is deleted."""
    server = ServerFolder.find(fleet)
    with FileLock(server.path / ".lock"):
        if client not in server.clients():
            listed = ", ".join(map(str, server.clients())) or "none"
            raise FadeError(f"Client {client} has no key to revoke. These have: {listed}.")
        (aside := server.path / "revoked").mkdir(exist_ok=True)
        number = next(n for n in count(1) if not (aside / f"{client}.{n}.pub").exists())
        server.public_key(client).rename(aside / f"{client}.{number}.pub")
        folder = _folder_of(server, client)
        with suppress(FileNotFoundError):
            folder.rename(folder.with_name(f"{folder.name}.revoked-{number}"))


def _issue(server: ServerFolder, client: int) -> Path:
    folder, key = _folder_of(server, client), certificates.new_key()
    check_unused(folder)
    with _drafting(folder) as draft:
        _write_member(draft / "device.key", key, name_of(client), server)
        text = DEVICE_FILE.format(
            client=client,
            server=server.server,
            port=server.port,
            signers=json.dumps(server.signers),
        )
        (draft / DeviceFolder.FILE_NAME).write_text(text)
    write_whole(server.public_key(client), certificates.public_ssh_form(key))
    return folder


def _write_member(path: Path, key: certificates.Key, name: str, server: ServerFolder) -> None:
    """Write a key, with a certificate if the authority is here to give one."""
    _write_private(path, certificates.ssh_form(key))
    path.with_name("ca.crt").write_bytes(server.authority.read_bytes())
    if _authority_key(server).exists():
        authority = certificates.read_certificate(server.authority)
        authority_key = certificates.read_key(_authority_key(server))
        certificate = certificates.member_certificate(name, key, authority, authority_key)
        path.with_suffix(".crt").write_bytes(certificate)


def _authority_key(server: ServerFolder) -> Path:
    return server.path.parent / AUTHORITY / "ca.key"


def _folder_of(server: ServerFolder, client: int) -> Path:
    return server.path.parent / f"device-{client}"


def _hosts(names: list[str]) -> list[str]:
    try:
        return [host(name) for listed in names for name in listed.split(",")]
    except ValueError as error:
        raise FadeError(f"--server: {error}.") from None


def _listen_on(hosts: list[str]) -> str:
    """Return an address that reaches beyond this machine only if one of its names does."""
    if all(map(_is_loopback, hosts)):
        return LOOPBACK if hosts[0] == "localhost" else hosts[0]
    return "::" if ":" in hosts[0] else "0.0.0.0"


def _is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


@contextmanager
def _drafting(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        writing(target),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=".keys-") as scratch,
    ):
        yield (draft := _private_folder(Path(scratch, "draft")))
        draft.replace(target)


def _private_folder(path: Path) -> Path:
    """Make a folder for its owner alone, which git leaves out wherever it is copied to."""
    path.mkdir(mode=0o700)
    (path / ".gitignore").write_text("*\n")
    return path


def _write_private(path: Path, content: bytes) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
