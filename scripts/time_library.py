"""Times SchNet's energies and forces as a C library, in eager torch and under AOTInductor."""

import ctypes
import runpy
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch.fx.experimental.proxy_tensor import make_fx

from idxc.bench.harness import keep_freed_memory, time_in_turns
from idxc.cli import main as idxc

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/forces/schnet.py"


def ahead_of_time(model, inputs, folder):
    """For these sizes alone. make_fx writes the gradient out, which torch.export cannot."""
    exported = torch.export.export(make_fx(model)(*inputs), inputs)
    return aoti_load_package(aoti_compile_and_package(exported, package_path=f"{folder}/m.pt2"))


def as_library(source, folder):
    assert not idxc(["import", source, "-o", f"{folder}/schnet.mlir"])
    assert not idxc(["compile", f"{folder}/schnet.mlir", "--library", "-o", f"{folder}/lib"])
    library = ctypes.CDLL(f"{folder}/lib/libschnet.so")
    library.schnet_create.restype = ctypes.c_void_p
    handle = library.schnet_create(torch.get_num_threads())

    def call(*inputs):
        _, position, i, *_, reference = inputs
        results = torch.empty_like(reference), torch.empty_like(position)
        sizes = len(position), len(position), len(i), len(reference)
        words = handle, *sizes, *(tensor.data_ptr() for tensor in (*inputs, *results))
        assert not library.schnet_main(*map(ctypes.c_int64, words))
        return results

    return call


def main(factory=f"{EXAMPLE}:make"):
    file, _, name = factory.rpartition(":")
    model, _ = runpy.run_path(file)[name]()
    model.requires_grad_(False)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        runs = {"eager": model, "idxc": as_library(factory, folder)}
        for count in (2, 16, 128):
            given = runpy.run_path(str(EXAMPLE))["molecules"](count)
            runs["AOTInductor"] = ahead_of_time(model, given, folder)
            for run in runs.values():
                torch.testing.assert_close(run(*given), model(*given), atol=1e-4, rtol=1e-4)
            times = time_in_turns({who: partial(run, *given) for who, run in runs.items()}, 2)
            figures = ", ".join(f"{who} {1e3 * seconds:.2f} ms" for who, seconds in times.items())
            print(f"{len(given[0])} atoms, {len(given[2])} pairs: {figures}")


if __name__ == "__main__":
    main(*sys.argv[1:])
