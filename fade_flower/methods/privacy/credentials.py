"""How a device or the key holder proves to another that the fleet's authority knows it.

Their words pass through the server, which could otherwise make up as many devices as it likes.
"""

from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import NameOID

KEY_HOLDER = "key holder"
KEY_HOLDER_VARIABLE = "FADE_KEY_HOLDER"
"""Gives a ServerApp the key holder's command, as a list in JSON."""
# The same key signs Flower's requests, and neither signature may pass for the other.
PURPOSE = b"fade-flower statement\n"
SCHEME = ec.ECDSA(hashes.SHA384())

Proof = tuple[bytes, bytes]
"""A certificate, and its key's signature."""


@dataclass(frozen=True)
class Credentials:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate
    authority: x509.Certificate

    def prove(self, statement: bytes) -> Proof:
        signature = self.key.sign(PURPOSE + statement, SCHEME)
        return self.certificate.public_bytes(Encoding.DER), signature

    def author_of(self, statement: bytes, proof: Proof | None) -> str:
        """Return the name in the proof's certificate, if that is this fleet's and the proof holds.

        Otherwise the name is empty.
        """
        if proof is None:
            return ""
        try:
            certificate = x509.load_der_x509_certificate(proof[0])
            certificate.verify_directly_issued_by(self.authority)
            key = certificate.public_key()
            assert isinstance(key, ec.EllipticCurvePublicKey)
            key.verify(proof[1], PURPOSE + statement, SCHEME)
        except (ValueError, TypeError, InvalidSignature):
            return ""
        return str(certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value)
