"""Calls a library from `idxc compile --library` on tensors, going by its header alone."""

import ctypes
import re
from pathlib import Path

import torch

from idxc.dialects.dtypes import DTYPES
from idxc.dialects.sizes import parse_size, substitute
from idxc.errors import ArgumentError, IndexRangeError

ERRORS = {1: IndexRangeError, 2: ArgumentError, 3: MemoryError}


class SizeResult(torch.Tensor):
    pass


class Library:
    def __init__(self, folder, name, threads=2):
        self.name, self.header = name, Path(folder, f"{name}.h").read_text()
        self.library = ctypes.CDLL(str(Path(folder, f"lib{name}.so").resolve()))
        self["create"].restype, self["message"].restype = ctypes.c_void_p, ctypes.c_char_p
        self["instructions"].restype = ctypes.c_char_p
        self.handle = ctypes.c_void_p(self["create"](threads))

    def __getitem__(self, function):
        return getattr(self.library, f"{self.name}_{function}")

    def raw(self, function, *words):
        words = [w.data_ptr() if torch.is_tensor(w) else w for w in words]
        if status := self[function](self.handle, *map(ctypes.c_int64, words)):
            raise ERRORS[status](self["message"](self.handle).decode())

    def call(self, function, *tensors, **sizes):
        """`sizes` are those that no input has, or the room for those from data."""
        declared = self.header.partition(f" {self.name}_{function}(")[2].partition("\n\n")[0]
        arrays = re.findall(r"(const)? \w+ \*.*: (\w+)\[(.*)\]", declared)
        shapes = [[parse_size(d) for d in dims.split(", ") if d] for *_, dims in arrays]
        assert len(tensors) == sum(bool(is_input) for is_input, *_ in arrays)
        for shape, tensor in zip(shapes, tensors, strict=False):
            sizes = dict(zip(map(str, shape), tensor.shape, strict=True)) | sizes
        found = {
            name: torch.tensor(sizes[name]) for name in re.findall(r"(\w+): its room", declared)
        }
        outputs = [(a[1], shape) for a, shape in zip(arrays, shapes, strict=True) if not a[0]]

        def shaped(shape):
            return torch.Size(
                substitute(d, sizes | {n: int(k) for n, k in found.items()}) for d in shape
            )

        results = [
            torch.empty(shaped(shape), dtype=getattr(torch, DTYPES[kind].torch_name))
            for kind, shape in outputs
        ]
        tensors_out = [*results]
        given = [sizes[name] for name in re.findall(r" int64_t, +/\* (\w+)", declared)]
        for place in map(int, re.findall(r"out(\d+): the size", declared)):
            results.insert(place, torch.zeros(1, dtype=torch.int64).as_subclass(SizeResult))
        self.raw(function, *given, *(t.contiguous() for t in tensors), *results, *found.values())
        for result, (_, shape) in zip(tensors_out, outputs, strict=True):
            result.resize_(shaped(shape))
        return [int(r) if isinstance(r, SizeResult) else r for r in results]
