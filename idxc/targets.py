"""What each machine can do. Passes ask a record about capabilities, never about its name."""

from __future__ import annotations

from dataclasses import dataclass, replace

from idxc.dialects.dtypes import F32, F64, I32, I64, DType
from idxc.errors import UnsupportedError


@dataclass(frozen=True)
class Architecture:
    name: str
    vendor: str
    wave_width: int
    # Types with an atomic add in hardware, not as a compare-and-swap loop.
    atomic_adds: frozenset[DType]
    atomic_bytes: int = 4  # of f32, that one instruction adds
    parameter_bytes: int = 4096  # that one launch can pass
    cache_bytes: int = 0  # of the L2 cache, in which atomics do their adding

    @property
    def pays_for_launches(self) -> bool:
        """Whether a launch costs as much as a small kernel, so that fewer are worth some memory."""
        return self.wave_width > 1


VECTOR_BYTES = 16  # that one instruction of a GPU's thread moves
HIP_THREADS = 256  # in a block of a fused kernel, as IDX_THREADS says
UNSPLIT_ENTRIES = 64  # that every GPU schedule sums as one chunk, and so with no fix-up
_INTEGERS = frozenset({I32, I64})
HOST = Architecture("host", "cpu", 1, frozenset())
GPUS = {
    gpu.name: gpu
    for gpu in (
        Architecture("sm_80", "nvidia", 32, _INTEGERS | {F32, F64}, 4, 32764, 40 << 20),
        Architecture("sm_90", "nvidia", 32, _INTEGERS | {F32, F64}, 16, 32764, 50 << 20),
        Architecture("gfx90a", "amd", 64, _INTEGERS, cache_bytes=8 << 20),
        Architecture("gfx942", "amd", 64, _INTEGERS | {F32, F64}, cache_bytes=32 << 20),
        Architecture("gfx1100", "amd", 32, _INTEGERS, cache_bytes=6 << 20),
    )
}
DEFAULT_ARCHITECTURES = {"cpu": HOST, "triton": GPUS["sm_90"], "hip": GPUS["gfx942"]}


@dataclass(frozen=True)
class Target:
    name: str  # which emitter and which driver: cpu, triton or hip
    architecture: Architecture
    atomics: bool = True  # whether the user allows them
    tunes: bool = False  # whether the runtime times a few variants of each kernel on the GPU

    def can_add_atomically(self, dtype: DType) -> bool:
        return self.atomics and atomic_accumulator(dtype) in self.architecture.atomic_adds

    def without_atomics(self) -> Target:
        return replace(self, atomics=False)


def atomic_accumulator(dtype: DType) -> DType:
    """The memory that atomic adds of `dtype` go into: narrow types widen, and round once."""
    return I32 if dtype.is_integer and dtype.itemsize < 4 else dtype.computed


def lane_type(dtype: DType) -> DType:
    """The type in which Triton accumulates `dtype`."""
    return I32 if dtype.itemsize < 4 else dtype


def find_target(name: str = "cpu", arch: str | None = None, atomics: bool = True) -> Target:
    if name not in DEFAULT_ARCHITECTURES:
        known = ", ".join(DEFAULT_ARCHITECTURES)
        raise UnsupportedError(f"unknown target {name!r}: choose from {known}")
    default = DEFAULT_ARCHITECTURES[name]
    if arch is None or arch == default.name:
        return Target(name, default, atomics)
    if default is HOST:
        raise UnsupportedError(
            f"the cpu target takes no architecture (got {arch!r}): its C is built where it runs"
        )
    if arch not in GPUS:
        raise UnsupportedError(f"unknown architecture {arch!r}: choose from {', '.join(GPUS)}")
    return Target(name, GPUS[arch], atomics)
