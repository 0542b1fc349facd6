"""The `.npz` container: a format version, a JSON description, and arrays of numbers."""

import io
import json
import math
import os
import zipfile
from typing import Any, BinaryIO

import numpy as np

# The newest format. A change that an older release would misread raises it. Every older one stays readable.
VERSION = 1
VERSION_ENTRY, MODEL_ENTRY = "format_version", "kgpu_model"
# `write` compresses nothing, but another program may have. A file may unpack to this many times its size,
# or to the allowance if that is more.
MOST_GROWTH, ALLOWANCE = 32, 1 << 24

_HEADERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


def write(file: BinaryIO, description: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Equal models give equal bytes: no entry carries the time."""
    text = json.dumps(description, allow_nan=False).encode("ascii")
    entries: dict[str, Any] = {
        VERSION_ENTRY: np.array(VERSION, np.int64),
        MODEL_ENTRY: np.frombuffer(text, np.uint8),
    }
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in (entries | arrays).items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def read(file: BinaryIO) -> tuple[Any, dict[str, np.ndarray]]:
    """The description and the arrays. Nothing is allocated on the strength of a size that the file claims."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(8)
    if not b"PK\x03\x04".startswith(start[:4]) or not size:
        hint = "; for LIBSVM's model files, use load_libsvm" if start == b"svm_type" else ""
        raise ValueError(f"it is not a kgpu model: it is {'not an .npz archive' if size else 'empty'}{hint}")
    try:
        archive = zipfile.ZipFile(file)
    except Exception as error:  # `zipfile` has half a dozen kinds for a bad directory.
        raise ValueError(f"it is truncated or damaged: its directory cannot be read ({error})") from None
    entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
    if missing := [name for name in (VERSION_ENTRY, MODEL_ENTRY) if name not in entries]:
        raise ValueError(f"it is not a kgpu model, or is damaged: it has no entry {missing[0]!r}")

    _check_sizes([entries[VERSION_ENTRY]], size)
    _check_version(_array(archive, entries.pop(VERSION_ENTRY)))
    _check_sizes(list(entries.values()), size)
    arrays = {name: _array(archive, entry) for name, entry in entries.items()}
    try:
        return json.loads(arrays.pop(MODEL_ENTRY).tobytes().decode("ascii")), arrays
    except ValueError as error:
        raise ValueError(f"it is damaged: its description is not JSON ({error})") from None


def _check_version(version: np.ndarray) -> None:
    if version.shape or version.dtype.kind not in "iu" or version < 1:
        raise ValueError("it is damaged: its format version is not a positive integer")
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, which is newer than this release reads ({VERSION}): "
            "upgrade kgpu"
        )


def _check_sizes(entries: list[zipfile.ZipInfo], size: int) -> None:
    for entry in entries:
        # The other methods unpack without a limit.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"it is damaged: entry {entry.filename!r} has an unknown compression")
    packed, unpacked = sum(each.compress_size for each in entries), sum(each.file_size for each in entries)
    if packed > size or unpacked > max(MOST_GROWTH * size, ALLOWANCE):
        raise ValueError(
            f"it is damaged, or compressed too far to trust: its {size:,} bytes claim to hold "
            f"{max(packed, unpacked):,}"
        )


def _array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    try:
        with archive.open(entry) as packed:
            data = packed.read(entry.file_size)  # This checks the CRC, and stops at the size given.
        stream = io.BytesIO(data)
        shape, is_fortran, dtype = _HEADERS[np.lib.format.read_magic(stream)](stream)
        if dtype.kind not in "biufc":
            raise ValueError(f"it holds {dtype}, not numbers")
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
            raise ValueError(f"it claims shape {shape}, but has {len(data) - stream.tell()} bytes")
        array = np.frombuffer(data, dtype, offset=stream.tell())
        return array.reshape(shape, order="F" if is_fortran else "C").astype(dtype.newbyteorder("="))
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"it is damaged: entry {entry.filename!r} cannot be read ({error})") from None
