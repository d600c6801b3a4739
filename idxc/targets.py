"""What each machine can do. Passes ask a record about capabilities, never about its name."""

from __future__ import annotations

from dataclasses import dataclass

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
    is_gpu: bool = True
    # The rest default to what every GPU does.
    # A plan sorts other tensors along with its entries. A GPU's waves hide the wait without that.
    carries_payload: bool = False
    # A result may replace a tensor that its kernel reads. A GPU's threads may read an element again
    # after another has written it, and through a cache that does not see the kernel's stores.
    overwrites_inputs: bool = False
    # A zero divisor can raise an error. It would stop a GPU, where eager torch carries on.
    checks_divisors: bool = False
    runs_keys: bool = False  # a kernel can add up by `idx.key`, with no plan
    revisits_rows: bool = True  # a kernel can use a reduction of features along those features
    stores_beside_empty_axes: bool = True  # a store runs even if an axis that it lacks is empty

    @property
    def pays_for_launches(self) -> bool:
        """Whether a launch costs as much as a small kernel, so that fewer are worth some memory."""
        return self.wave_width > 1


VECTOR_BYTES = 16  # that one instruction of a GPU's thread moves
HIP_THREADS = 256  # in a block of a fused kernel
HIP_MAX_LANES = 32  # in a team of threads: the narrowest wave
# The partial results that one HIP thread merges without a team. Stored folders have it compiled in.
HIP_FEW_PARTIALS = 64
MOST_CHUNKS = 4096  # of a dense row on a GPU, so that its fix-up stays short
UNSPLIT_ENTRIES = 64  # that every GPU schedule sums as one chunk, and so with no fix-up
_INTEGERS = frozenset({I32, I64})
HOST = Architecture(
    "host",
    "cpu",
    1,
    frozenset(),
    is_gpu=False,
    carries_payload=True,
    overwrites_inputs=True,
    checks_divisors=True,
    runs_keys=True,
    revisits_rows=False,
    stores_beside_empty_axes=False,
)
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
    name: str  # which scheduler, printer and driver: cpu, triton or hip
    architecture: Architecture
    atomics: bool = True  # whether the user allows them
    tunes: bool = False  # whether the runtime times a few variants of each kernel on the GPU

    @property
    def key(self) -> str:
        """The same text in every process, which a set's order is not."""
        facts = vars(self.architecture).values()
        plain = [sorted(map(str, fact)) if isinstance(fact, frozenset) else fact for fact in facts]
        return repr([self.name, plain, self.atomics, self.tunes])

    def can_add_atomically(self, dtype: DType) -> bool:
        return self.atomics and atomic_accumulator(dtype) in self.architecture.atomic_adds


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
    if not default.is_gpu:
        raise UnsupportedError(
            f"the cpu target takes no architecture (got {arch!r}): its C is built where it runs"
        )
    if arch not in GPUS:
        raise UnsupportedError(f"unknown architecture {arch!r}: choose from {', '.join(GPUS)}")
    return Target(name, GPUS[arch], atomics)
