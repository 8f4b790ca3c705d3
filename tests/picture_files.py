"""Image files of kinds that Pillow cannot write, made byte by byte from the formats' standards."""

import struct
import zlib
from pathlib import Path

import numpy as np


def write_png(path, values, bits, transparent=None, orientation=None):
    """`values` is height x width x channels: grey, grey and alpha, RGB or RGBA."""
    height, width, channels = values.shape
    if bits == 16:
        rows = values.astype(">u2").view(np.uint8).reshape(height, -1)
    else:
        digits = np.unpackbits(values.astype(np.uint8)[..., None], axis=-1)[..., 8 - bits :]
        rows = np.packbits(digits.reshape(height, -1), axis=1)
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    chunks = {b"IHDR": struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)}
    if transparent is not None:
        chunks[b"tRNS"] = np.array(transparent, ">u2").tobytes()
    if orientation:
        chunks[b"eXIf"] = b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 274, 3, 1, orientation, 0, 0)
    chunks[b"IDAT"] = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks[b"IEND"] = b""
    parts = [
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    ]
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def write_grey_tiff(path, values, bits, *, white_is_zero=False, orientation=1, deflate=False):
    """`values` is height x width, of 8 or 16 bits."""
    height, width = values.shape
    body = values.astype(f"<u{bits // 8}").tobytes()
    body = zlib.compress(body) if deflate else body
    tags = {256: width, 257: height, 258: bits, 259: 8 if deflate else 1}
    tags |= {262: int(not white_is_zero), 273: 8 + 2 + 9 * 12 + 4, 274: orientation}
    tags |= {278: height, 279: len(body)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    Path(path).write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + body)
