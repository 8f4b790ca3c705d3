"""The fleet's own certificate authority, the server's certificate, and the devices' keys."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fade_flower.errors import FadeError
from fade_flower.methods.privacy.credentials import Credentials

Key = ec.EllipticCurvePrivateKey

# Devices are unattended, so a certificate outlasts them. It begins early for clocks that lag.
LIFETIME, HEAD_START = timedelta(days=3650), timedelta(days=1)
USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP384R1())


def tls_form(key: Key) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())


def ssh_form(key: Key) -> bytes:
    """Return a private key in the form that Flower reads."""
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())


def public_ssh_form(key: Key) -> bytes:
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def read_key(path: Path, *, ssh: bool = False) -> Key:
    load = serialization.load_ssh_private_key if ssh else serialization.load_pem_private_key
    try:
        if isinstance(key := load(path.read_bytes(), None), Key):
            return key
    except (ValueError, TypeError, UnsupportedAlgorithm):
        pass
    raise FadeError(f"{path} is not a key that `fade fleet` made. Copy it again.")


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_ssh_public_key(path.read_bytes())
        if isinstance(key, ec.EllipticCurvePublicKey):
            return key
    except (ValueError, UnsupportedAlgorithm):
        pass
    raise FadeError(f"{path} is not an ECDSA public key in OpenSSH's form.")


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except ValueError:
        raise FadeError(f"{path} is not a certificate. Copy it again.") from None


def read_credentials(key: Path) -> Credentials:
    """Read a key, and the two certificates that lie beside it."""
    files = key.with_suffix(".crt"), key.with_name("ca.crt")
    return Credentials(read_key(key, ssh=True), *map(read_certificate, files))


def authority_certificate(key: Key) -> bytes:
    name = _named(f"fade-flower authority {x509.random_serial_number() % 16**8:08x}")
    draft = _draft(name, key, issuer=name, uses={"key_cert_sign", "crl_sign"})
    draft = draft.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return draft.sign(key, hashes.SHA384()).public_bytes(Encoding.PEM)


def server_certificate(
    key: Key, hosts: list[str], authority: x509.Certificate, authority_key: Key
) -> bytes:
    name = _named("fade-flower server")
    draft = _draft(name, key, issuer=authority.subject, uses={"digital_signature"})
    for extension in (
        x509.BasicConstraints(ca=False, path_length=None),
        x509.SubjectAlternativeName(map(_alternative_name, hosts)),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
    ):
        draft = draft.add_extension(extension, critical=False)
    return draft.sign(authority_key, hashes.SHA384()).public_bytes(Encoding.PEM)


def member_certificate(
    name: str, key: Key, authority: x509.Certificate, authority_key: Key
) -> bytes:
    """Return a certificate for a device or the key holder.

    It names no host, so it cannot stand in for the server's.
    """
    draft = _draft(_named(name), key, issuer=authority.subject, uses={"digital_signature"})
    draft = draft.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
    return draft.sign(authority_key, hashes.SHA384()).public_bytes(Encoding.PEM)


def _draft(
    name: x509.Name, key: Key, *, issuer: x509.Name, uses: set[str]
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder(
            issuer_name=issuer,
            subject_name=name,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - HEAD_START,
            not_valid_after=now + LIFETIME,
        )
        .add_extension(x509.KeyUsage(**{use: use in uses for use in USES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _named(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
