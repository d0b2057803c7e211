"""The framing of TensorBoard's event files.

TensorBoard's own writer imports TensorFlow where that is installed, and checksums byte by byte in
Python, which would keep the interpreter from the training loop.
"""

import functools
import struct

import numpy as np

from gradvitals.core.backend import Array

_POLYNOMIAL = 0x82F63B78
_BLOCK = 256
_ONES = 0xFFFFFFFF


def framed(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return b"".join([length, _checksum(length), data, _checksum(data)])


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & _ONES)


@functools.cache
def _shares() -> Array:
    """What each byte adds to the remainder of a block, for each place in the block."""
    shares = np.empty((_BLOCK, 256), np.uint32)
    remainders = np.arange(256, dtype=np.uint32)
    for place in reversed(range(_BLOCK)):
        for _ in range(8):
            remainders = (remainders >> 1) ^ ((remainders & 1) * np.uint32(_POLYNOMIAL))
        shares[place] = remainders
    return shares


def crc32c(data: bytes) -> int:
    """The Castagnoli checksum of four bytes or more.

    >>> hex(crc32c(b"123456789"))
    '0xe3069283'
    """
    # The remainder is linear in the bytes, so leading zeros are free and blocks are independent.
    start = -len(data) % _BLOCK
    padded = np.frombuffer(bytearray(start) + data, np.uint8)
    padded[start : start + 4] ^= 0xFF
    shares, crc = _shares(), 0
    blocks = shares[np.arange(_BLOCK), padded.reshape(-1, _BLOCK)]
    for block in np.bitwise_xor.reduce(blocks, axis=1).tolist():
        carried, crc = crc, block
        for place, byte in enumerate(carried.to_bytes(4, "little")):
            crc ^= shares.item(place, byte)
    return crc ^ _ONES
