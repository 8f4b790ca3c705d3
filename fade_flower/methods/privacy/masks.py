"""Masks that hide a vector of 32-bit words, and the keys that they come from."""

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from fade_flower.federation.internals.crypto import asymmetric, generate_shared_key

Words = NDArray[np.uint32]
"""Their sums wrap around."""

SEED_BYTES, WORDS_AT_ONCE = 32, 2**16


class Mask:
    """Masks by AES-256 in counter mode, under a key that follows from the seed and the terms."""

    def __init__(self, seed: bytes, terms: str = "", *, subtracts: bool = False) -> None:
        key = HKDF(hashes.SHA256(), 32, None, f"fade-flower mask {terms}".encode()).derive(seed)
        self._stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        self._operation = np.subtract if subtracts else np.add

    def apply(self, words: Words) -> None:
        """Apply the mask in place to the next words of the vector."""
        for start in range(0, len(words), WORDS_AT_ONCE):
            piece = words[start : start + WORDS_AT_ONCE]
            mask = np.frombuffer(self._stream.update(bytes(piece.nbytes)), "<u4")
            self._operation(piece, mask, out=piece)


def key_pair() -> tuple[bytes, bytes]:
    """Return a new private key and its public one."""
    private, public = asymmetric.generate_key_pairs()
    return asymmetric.private_key_to_bytes(private), asymmetric.public_key_to_bytes(public)


def shared_secret(private: bytes, public: bytes) -> bytes:
    """Return the secret that the other side finds too, or raise ValueError for what is no key."""
    own, other = asymmetric.bytes_to_private_key(private), asymmetric.bytes_to_public_key(public)
    return generate_shared_key(own, other)
