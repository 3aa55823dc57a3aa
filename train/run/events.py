"""TensorBoard event files, for scalars only.

Written here because tensorboardX imports torch whenever it is installed, which costs a short run seconds.
"""

import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

PATTERN = "events.out.tfevents.*.transformer"


def _crc_entry(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (0x82F63B78 * (value & 1))
    return value


_CRC_TABLE = [_crc_entry(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, payload: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(payload)) + payload


def _record(body: bytes) -> bytes:
    event = struct.pack("<Bd", 0x09, time.time()) + body  # Event.wall_time
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


class Events:
    """One event file. It starts with the lines kept so far, and replaces any that a dead run left."""

    def __init__(self, folder: Path, rows: Iterable[Mapping[str, Any]]) -> None:
        folder.mkdir(exist_ok=True)
        for stale in folder.glob(PATTERN):
            stale.unlink()
        self.path = folder / f"events.out.tfevents.{int(time.time())}.transformer"
        self.path.write_bytes(_record(_field(3, b"brain.Event:2")) + b"".join(map(self._scalars, rows)))

    def write(self, row: Mapping[str, Any]) -> None:
        with self.path.open("ab") as file:
            file.write(self._scalars(row))

    @staticmethod
    def _scalars(row: Mapping[str, Any]) -> bytes:
        scalars = {name: value for name, value in row.items() if name != "step" and value is not None}
        values = (_field(1, name.encode()) + struct.pack("<Bf", 0x15, value) for name, value in scalars.items())
        return _record(b"\x10" + _varint(row["step"]) + _field(5, b"".join(_field(1, value) for value in values)))
