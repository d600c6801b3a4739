"""Tensors in `.npz` files. Nothing is unpickled.

NumPy has no bfloat16, so such a tensor is saved as float32, which holds it exactly.
"""

from __future__ import annotations

import hashlib
import io
import math
import os
import zipfile
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from idxc.dialects.dtypes import BF16
from idxc.errors import ArgumentError
from idxc.files import writing_atomically
from idxc.program.artifact import SizeSlot, Slot, TensorSlot

_SAVEZ = "numpy.savez(file, arg0=..., arg1=...)"
_UNREADABLE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile)


def save_arrays(
    path: str | os.PathLike[str], arrays: Mapping[str, Tensor | int], marked: bool = False
) -> None:
    """The mark, which `is_marked` finds, is the zip file's comment. NumPy ignores it."""
    with writing_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, to_numpy(value), allow_pickle=False)
        if marked:
            archive.comment = _mark(archive)


def _mark(archive: zipfile.ZipFile) -> bytes:
    """It depends on the contents, because a tool that updates a zip file keeps the comment."""
    members = [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
    return b"idxc " + hashlib.sha256(ascii(members).encode()).hexdigest().encode()


def is_marked(path: str | os.PathLike[str]) -> bool:
    """Whether `save_arrays` marked this file, and its arrays have not changed since."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _mark(archive)
    except _UNREADABLE:
        return False


def to_numpy(value: Tensor | int) -> np.ndarray:
    tensor = torch.as_tensor(value)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def load_arrays(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    name, arrays = os.fspath(path), {}
    where = name
    try:
        with open(path, "rb") as file:
            archive = zipfile.ZipFile(file if file.seekable() else io.BytesIO(file.read()))
            for member in archive.infolist():
                key = member.filename.removesuffix(".npy")
                where = f"{key[:80]!r} of {name}"
                arrays[key] = _read_member(archive, member)
    except zipfile.BadZipFile as error:
        advice = f"; {_SAVEZ} writes one" * (where == name)
        raise ArgumentError(f"cannot read {where}: not a whole .npz ({error}){advice}") from None
    except Exception as error:  # zlib, zipfile and NumPy each have several kinds of their own
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ArgumentError(f"cannot read {where}: {str(cause)[:300]}") from None
    return arrays


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    try:
        is_first = npy.read_magic(stream) == (1, 0)
    except ValueError:  # as in what torch.save writes, which is a zip file too
        raise ValueError(f"it is not a NumPy array: write the file with {_SAVEZ}") from None
    shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(stream)
    return shape, dtype


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Tensor:
    with archive.open(member) as stream:
        shape, dtype = _read_header(stream)
        if dtype.kind not in "fiub" and dtype != np.dtype("V2"):
            raise ValueError(f"it holds {dtype}, and only arrays of numbers are read")
        if math.prod(shape) * dtype.itemsize > member.file_size:  # before anything is allocated
            raise ValueError(f"it is too short for its shape, {list(shape)}")
        stream.seek(0)
        array = npy.read_array(stream, allow_pickle=False)
    if dtype.kind == "V":  # how the ml_dtypes package saves bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.astype(dtype.newbyteorder("="), copy=False))


def value_for(slot: Slot, array: Tensor, label: str) -> Tensor | int:
    """An array as the value of an argument. Only bfloat16 is converted to."""
    if isinstance(slot, SizeSlot):
        if array.ndim or array.is_floating_point() or array.dtype == torch.bool:
            raise ArgumentError(f"{label} must be one integer: the size {slot.size}")
        return int(array)
    if not isinstance(slot, TensorSlot):
        raise ArgumentError(f"{label} would have to be a plan, which a file cannot hold")
    if slot.dtype == BF16 and array.dtype == torch.float32:
        return array.bfloat16()
    found = str(array.dtype).removeprefix("torch.")
    if found != slot.dtype.torch_name:
        raise ArgumentError(f"{label} must have the dtype {slot.dtype.torch_name}, but has {found}")
    return array


def take_arguments(
    slots: Sequence[Slot], arrays: dict[str, Tensor], file: str
) -> list[Tensor | int]:
    """Remove `arg0`, `arg1`, ... from `arrays`, and give them as a call's arguments."""
    names = [f"arg{number}" for number in range(len(slots))]
    if missing := [name for name in names if name not in arrays]:
        held = ", ".join(repr(name[:40]) for name in list(arrays)[:20]) or "nothing"
        advice = f"; name the arrays, as in {_SAVEZ}" * ("arr_0" in arrays)
        raise ArgumentError(f"{file} lacks {', '.join(missing[:20])}: it holds {held}" + advice)
    if f"arg{len(slots)}" in arrays:
        raise ArgumentError(f"{file} has arg{len(slots)}, but there are {len(slots)} arguments")
    pairs = zip(slots, names, strict=True)
    return [value_for(slot, arrays.pop(name), f"{name} of {file}") for slot, name in pairs]
