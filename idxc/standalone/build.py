"""Builds each kernel for each set of vector instructions, and links them with the host's code."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from idxc.codegen.cpu.launch import PLAN_WORDS
from idxc.codegen.text import Writer, packaged_text
from idxc.errors import VALUE_CHECKS, ToolchainError
from idxc.program.artifact import Kernel
from idxc.runtime import progress
from idxc.runtime.cpu import plans
from idxc.runtime.cpu.toolchain import IS_X86, built_file, compile_c, usual_flags
from idxc.standalone.interface import Interface
from idxc.standalone.steps import FunctionPrinter, Shared, c_string

MARK = "This library was written by idxc compile --library."
_HIDDEN = "-fvisibility=hidden"
_ALIGNMENT = 64


class _Level(NamedTuple):
    name: str
    features: tuple[str, ...] = ()

    @property
    def flags(self) -> list[str]:
        # Every processor with AVX2 converts halves, but not every compiler can ask it.
        return [f"-m{name}" for name in (*self.features, "f16c")] if self.features else []


_AVX2 = ("avx2", "fma", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The best first.
_WIDER = [_Level("avx512", _AVX512), _Level("avx2", _AVX2)] if IS_X86 else []
_LEVELS = [*_WIDER, _Level("baseline")]


@progress.stage("linking a library")
def build_library(interface: Interface, header: str, is_native: bool) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="idxc-") as scratch:
            return _build(interface, header, is_native, Path(scratch))
    except OSError as error:
        raise ToolchainError(f"cannot build the library: {error.strerror or error}") from None


def _build(interface: Interface, header: str, is_native: bool, scratch: Path) -> bytes:
    levels = [_Level("native")] if is_native else _LEVELS
    weights = {k: tensor for entry in interface.entries for k, tensor in entry.weights.items()}
    shared = Shared(interface.kernels, _save_weights(weights, scratch / "weights"))
    functions, tables = Writer(), Writer()
    objects: dict[str, tuple[Kernel, tuple[str, ...], _Level]] = {}
    for entry in interface.entries:
        FunctionPrinter(entry, shared, functions).write()
    for (name, defines), table in shared.builds.items():
        kernel = interface.kernels[name]
        key = hashlib.sha256(repr((kernel.code, defines)).encode()).hexdigest()[:16]
        symbols = {f"idx_{key}_{level.name}": level for level in levels}
        objects |= {symbol: (kernel, defines, level) for symbol, level in symbols.items()}
        _write_table(tables, table, kernel, [*symbols])

    def build(symbol: str) -> str:
        kernel, defines, level = objects[symbol]
        names = f"idx_launch={symbol}", f"idxc_gemm={symbol}", f"idx_last_error={symbol}_error"
        flags = usual_flags(kernel.details.get("has_chains", False), is_native)
        flags = [*(flag for flag in flags if flag != "-shared"), "-c", _HIDDEN, *level.flags]
        flags += [f"-D{define}" for define in (*defines, *names)]
        path = scratch / f"{symbol}.o"  # the cache may drop its own before the link
        path.write_bytes(built_file(kernel.code, flags, ".o").read_bytes())
        return str(path)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        built = list(pool.map(build, objects))
    parts = [header, packaged_text("idxc.runtime.cpu", "plans.c")]
    parts += [packaged_text("idxc.runtime.cpu", "sort.c")] * shared.sorts
    parts += [_settings(interface.prefix, shared.site_count, levels, scratch / "weights")]
    parts += [packaged_text(__package__, "handle.c"), tables.text(), functions.text()]
    flags = [*usual_flags(is_native=is_native), _HIDDEN, *built]
    return compile_c("\n".join(parts), flags, scratch)


def _save_weights(weights: Mapping[int, Tensor], path: Path) -> dict[int, int]:
    offsets = {}
    with path.open("wb") as file:
        for position, tensor in weights.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[position] = file.tell()
            if tensor.numel():
                file.write(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)
        file.write(MARK.encode())
    return offsets


def _write_table(out: Writer, table: str, kernel: Kernel, symbols: Sequence[str]) -> None:
    if kernel.kind == "gemm":
        out.line(f"gemm_kernel {', '.join(symbols)};")
        out.line(f"static gemm_kernel *const {table}[] = {{{', '.join(symbols)}}};")
        return
    for symbol in symbols:
        out.line(f"int {symbol}(const int64_t *);", f"const int64_t *{symbol}_error(void);")
    pairs = ", ".join(f"{{{symbol}, {symbol}_error}}" for symbol in symbols)
    out.line(f"static const fused_kernel {table}[] = {{{pairs}}};")


def _settings(prefix: str, sites: int, levels: Sequence[_Level], weights: Path) -> str:
    """What handle.c takes as given."""
    out = Writer()
    out.line(f"#define EXPORT(suffix) {prefix}_##suffix", f"#define SITE_COUNT {sites}")
    for status in ("OK", "BAD_INDEX", "BAD_ARGUMENT", "NO_MEMORY"):
        out.line(f"#define STATUS_{status} {prefix.upper()}_{status}")
    out.line(f"#define PLAN_WORDS {PLAN_WORDS}")
    out.line(f"#define MAX_NARROW {plans.MAX_NARROW}")
    out.line(f"#define MAX_UNSORTED_THREADS {plans.MAX_UNSORTED_THREADS}")
    out.line(f"#define VALUE_CHECKS {', '.join(map(c_string, VALUE_CHECKS))}")
    out.line(
        f"static const char *const LEVELS[] = {{{', '.join(c_string(n) for n, _ in levels)}}};"
    )
    with out.braces("static int can_run(int level)"):
        for number, level in enumerate(levels[:-1]):
            tests = " && ".join(f'__builtin_cpu_supports("{name}")' for name in level.features)
            out.line(f"if (level == {number}) return __builtin_cpu_init(), {tests};")
        out.line("return 1;")
    # A section of its own, so that large weights do not part the code from its data.
    section = '.pushsection .lrodata, "a"', f".balign {_ALIGNMENT}", "idx_weights:"
    assembly = "\n".join([*section, f".incbin {c_string(str(weights))}", ".popsection"])
    out.line(f"__asm__({c_string(assembly)});")
    out.line('extern char idx_weights[] __attribute__((visibility("hidden")));')
    out.line("static char *volatile weights __attribute__((used)) = idx_weights;")
    return out.text()
