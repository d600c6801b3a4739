"""Builds Triton kernels ahead of time, and reads their assembly. It must not be interpreted."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from idxc.runtime.gpu.kernels import through_python
from idxc.runtime.triton import driver, geometry
from idxc.runtime.triton.variants import compile_variant
from idxc.targets import GPUS


@contextmanager
def recording(launches=None):
    """Calls on CPU tensors launch nothing, and list the variants that a GPU would be given."""
    from idxc.runtime.gpu import host_program
    from idxc.runtime.triton import interpreter

    variants = []

    class Recorded(interpreter.Kernel):
        def load(self):
            def run(grid, stream, words):
                if launches is not None:
                    launches.append((self.variant, grid[0], self.arguments(words)))

            return through_python(run, sum(self.is_passed))

    def record(variant, device):
        variants.append(variant)
        return Recorded(variant, device)

    with (
        patch.object(driver, "_build", record),
        patch.object(driver.TritonDriver, "check_device", lambda self, device: None),
        patch.object(geometry, "INTERPRETED_ELEMENTS", 0),
        # No kernel has written the count.
        patch.object(host_program, "read_size", lambda _, known, origin: 5 if known < 0 else known),
    ):
        yield variants


@dataclass(frozen=True)
class Assembly:
    registers: int
    spilled_bytes: int
    vector_loads: int  # of 16 bytes
    vector_stores: int
    atomics: list[str]
    fused_multiply_adds: int
    buffer_loads: int  # AMD's
    stops: set[str]  # the instructions that stop the device, or prepare for that


def gpu_target(architecture):
    from triton.backends.compiler import GPUTarget

    if architecture.vendor == "nvidia":
        return GPUTarget("cuda", int(architecture.name.removeprefix("sm_")), 32)
    return GPUTarget("hip", architecture.name, architecture.wave_width)


def assemble(variant, architecture):
    from triton.runtime import driver

    target = gpu_target(architecture)
    driver.set_active(SimpleNamespace(get_current_target=lambda: target))  # which kernels ask
    kernel = compile_variant(variant, target)
    return _read_nvidia(kernel) if architecture.vendor == "nvidia" else _read_amd(kernel)


def _read_nvidia(kernel):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx, vector = kernel.asm["ptx"], r"\.global[.\w:]*\.(?:v4\.[bfu]32|v2\.[bfu]64)"
    # libdevice's sin and cos keep a small array on the stack, which the PTX declares. Spills are
    # what the assembler adds to that.
    declared = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", ptx)))
    return Assembly(
        registers=int(re.search(r"REG:(\d+)", usage)[1]),
        spilled_bytes=max(int(re.search(r"STACK:(\d+)", usage)[1]) - -(-declared // 16) * 16, 0),
        vector_loads=len(re.findall(rf"\bld{vector}|\bcp\.async\.cg", ptx)),
        vector_stores=len(re.findall(rf"\bst{vector}", ptx)),
        atomics=re.findall(r"\s((?:atom|red)\.[\w.:]+)", ptx),
        fused_multiply_adds=len(re.findall(r"\bfma\.", ptx)),
        buffer_loads=0,
        stops=set(re.findall(r"\b(?:membar\.sys|trap)\b", ptx)),
    )


def _read_amd(kernel):
    text = kernel.asm["amdgcn"]

    def field(name):
        return int(re.search(rf"\.{name}:\s+(\d+)", text)[1])

    return Assembly(
        registers=field("vgpr_count"),
        spilled_bytes=field("private_segment_fixed_size"),
        vector_loads=len(re.findall(r"\b(?:global|buffer)_load_(?:dwordx4|b128)", text)),
        vector_stores=len(re.findall(r"\b(?:global|buffer)_store_(?:dwordx4|b128)", text)),
        atomics=re.findall(r"\b(?:global|buffer|flat)_atomic_\w+|\bds_(?:add|cmpst)\w+", text),
        fused_multiply_adds=len(re.findall(r"\bv_(?:pk_|dual_)?fmac?_f(?:32|64)", text)),
        buffer_loads=text.count("buffer_load_"),
        stops=set(re.findall(r"\bs_(?:sleep|trap)\b", text)),
    )


def assemble_apart(jobs, directory):
    """The assembly of each variant and architecture's name, from a process of its own."""
    path = Path(directory, "jobs.pickle")
    path.write_bytes(pickle.dumps(jobs))
    environment = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(Path(directory, "cache"))
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    subprocess.run([sys.executable, __file__, path], env=environment, check=True)
    return [Assembly(**fields) for fields in pickle.loads(path.read_bytes())]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    found = [assemble(variant, GPUS[name]) for variant, name in pickle.loads(path.read_bytes())]
    path.write_bytes(pickle.dumps(list(map(asdict, found))))
