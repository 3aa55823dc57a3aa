"""Token files that other programs write: nanoGPT's .bin, llm.c's shards and .npy arrays. None is read whole."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from train.data.bucket_arrays import BucketArray
from train.data.memory_map import map_file
from transformer.errors import UserError
from transformer.storage.bucket import in_bucket

SCAN_ITEMS = 2**27  # a longer array is checked by even samples, so that a run starts at once
LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
LARGEST_VOCABULARY = 2**19
BLOCK = 2**16


def sampled(array: np.ndarray) -> Iterable[np.ndarray]:
    block = BLOCK
    if len(array) <= SCAN_ITEMS:
        return (array[i : i + 16 * block] for i in range(0, len(array), 16 * block))
    return (array[i : i + block] for i in np.linspace(0, len(array) - block, 256, dtype=np.int64))


def map_array(path: Path, dtype: str, offset: int = 0) -> Any:
    """A memory map, or what stands in for one in a bucket."""
    size = path.stat().st_size - offset
    if size <= 0 or size % np.dtype(dtype).itemsize:
        raise UserError(
            f"{path} is empty or truncated: {size} bytes are not a whole number of {np.dtype(dtype)} tokens."
        )
    if in_bucket(path):
        return BucketArray(path, np.dtype(dtype), offset, size // np.dtype(dtype).itemsize)
    return np.frombuffer(map_file(path), dtype, offset=offset)


def _could_be(halves: np.ndarray, dtype: str) -> bool:
    """Whether these uint16 values are as plausible as ids of a wider type.

    A wide id's upper half is 0. In the largest vocabularies it may be a few, but then its lower half ranges
    far higher, which sets it apart from the uint16 ids of a tiny vocabulary.
    """
    if halves.nbytes % np.dtype(dtype).itemsize:
        return False
    highest = highest_lower_half = 0
    for block in sampled(halves.view(dtype)):
        highest = max(highest, int(block.max()))
        if highest >= LARGEST_VOCABULARY:
            return False
        highest_lower_half = max(highest_lower_half, int((block % 2**16).max()))
    return 0 < highest < 2**16 or highest_lower_half >= 2**8


def _check_width(path: Path, halves: np.ndarray) -> None:
    """A bare .bin does not state its type, and wider ids would be read as two or four times as many tokens."""
    if isinstance(halves, BucketArray):  # its start will do. The rest of the length tells whether a width divides it
        halves = halves[: BLOCK + len(halves) % 4]
    if halves[:3].tobytes() == np.lib.format.MAGIC_PREFIX:
        raise UserError(f"{path} is a NumPy array with a header. Rename it to end in .npy.")
    for dtype, name in (("<u8", "int64"), ("<u4", "uint32")):
        if _could_be(halves, dtype):
            raise UserError(
                f"{path} seems to hold {name} ids, but a .bin file is read as uint16. Save it as a .npy file, "
                f"with its true type: np.save('tokens.npy', np.memmap({str(path)!r}, '{name}', 'r'))."
            )


def _read_npy(path: Path) -> Any:
    try:
        with path.open("rb", 4096) as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(file)
            offset = file.tell()
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} cannot be read as a .npy array of token ids: {error}") from None
    if dtype.kind not in "iu" or len(shape) != 1:
        raise UserError(f"{path} must hold one row of integer ids, but holds {dtype} {shape}.")
    if path.stat().st_size < offset + shape[0] * dtype.itemsize:
        raise UserError(f"{path} is not a whole .npy array of token ids: it is shorter than its header says.")
    if in_bucket(path):
        return BucketArray(path, dtype, offset, shape[0])
    return np.frombuffer(map_file(path), dtype, shape[0], offset)


def read_token_file(path: Path) -> np.ndarray:
    if path.suffix.lower() not in (".npy", ".bin"):
        raise UserError(f"{path} is compressed, and token files are memory-mapped. Decompress it first.")
    if path.suffix.lower() == ".npy":
        return _read_npy(path)
    with path.open("rb", 4096) as file:
        magic, version, count = np.frombuffer(file.read(12).ljust(12, b"\0"), "<i4").tolist()  # a tiny file has less
    if magic not in {known for known, _ in LLMC_DTYPES}:
        array = map_array(path, "<u2")
        _check_width(path, array)
        return array
    if (magic, version) not in LLMC_DTYPES:
        raise UserError(f"{path} is an llm.c shard of version {version}, which is not supported.")
    array = map_array(path, LLMC_DTYPES[magic, version], 1024)
    if len(array) != count % 2**32:
        raise UserError(
            f"{path} is truncated or damaged: its header counts {count:,} tokens, and it holds {len(array):,}."
        )
    return array
