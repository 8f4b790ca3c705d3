"""Vectors of 32-bit words under the CKKS scheme (Cheon et al., 2017), by TenSEAL.

They are only ever added, so one prime is enough. The scheme's error stays far below a half, and is
rounded away: sums are exact, and show nothing of the error, from which the key could be found.
"""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from fade_flower.errors import missing_extra
from fade_flower.methods.privacy.masks import Words
from fade_flower.methods.privacy.protocol import Member

# The most bits that the Homomorphic Encryption Standard allows this degree at 128-bit security.
DEGREE, PRIME_BITS = 4096, (60, 49)
SLOTS, SCALE = DEGREE // 2, 2**22
MOST_CIPHERTEXT_BYTES = 33 * SLOTS
# A reply of 512 MiB.
MOST_VALUES = 2**24


def _tenseal() -> Any:
    require_tenseal()
    import tenseal

    return tenseal


def require_tenseal() -> None:
    if find_spec("tenseal") is None:
        raise missing_extra("Encryption", "encryption")


def mask_terms(member: Member, work: str) -> str:
    """Return the terms from which a member's mask follows.

    A server that changes either on the way to the key holder gets noise.
    """
    return f"{member.floor} {work}"


def new_context() -> tuple[Any, bytes]:
    """Return a new context with a secret key, and its public part."""
    tenseal = _tenseal()
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, DEGREE, -1, [*PRIME_BITS], n_threads=1)
    context.global_scale = SCALE
    return context, context.serialize(save_galois_keys=False, save_relin_keys=False)


def public_context(key: bytes) -> Any:
    return _tenseal().context_from(key, n_threads=1)


def encrypted(context: Any, blocks: Iterable[Words]) -> Iterator[bytes]:
    encrypt = _tenseal().ckks_vector
    for block in blocks:
        for start in range(0, len(block), SLOTS):
            yield encrypt(context, block[start : start + SLOTS].view(np.int32).tolist()).serialize()


def parsed(context: Any, texts: list[bytes], length: int) -> list[Any]:
    """Parse ciphertexts, or raise ValueError if they are no fresh encryption of so many words."""
    sizes, parse = [min(SLOTS, length - at) for at in range(0, length, SLOTS)], _tenseal()
    if len(texts) != len(sizes) or max(map(len, texts)) > MOST_CIPHERTEXT_BYTES:
        raise ValueError("it has the wrong size")
    try:
        vectors = [parse.ckks_vector_from(context, text) for text in texts]
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    for vector, size in zip(vectors, sizes, strict=True):
        forms = [(each.size(), each.scale, each.is_ntt_form()) for each in vector.ciphertext()]
        if vector.size() != size or forms != [(2, SCALE, True)]:
            raise ValueError("it has the wrong form")
    return vectors


def decrypted(vectors: list[Any]) -> Words:
    pieces = (np.rint(np.array(vector.decrypt()) % 2**32).astype(np.uint64) for vector in vectors)
    return np.concatenate([piece.astype(np.uint32) for piece in pieces])
