"""Finding the C compiler, and building with it."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from disks import room_for

from idxc.errors import ToolchainError
from idxc.runtime.cpu.toolchain import find_toolchain, load_library

ANSWER = "int answer(void) { return VALUE; }"
THREADS = """
#ifdef _OPENMP
#include <omp.h>
#endif
int mask(int threads) {
  int seen = 0;
#pragma omp parallel num_threads(threads) reduction(| : seen)
#ifdef _OPENMP
  seen |= 1 << omp_get_thread_num();
#else
  seen = 1;
#endif
  return seen;
}
"""


@pytest.fixture
def logged_compiler(tmp_path, monkeypatch):
    """Installs a `CC` that notes each run, and fails on the given flags. Returns its log."""

    def install(*refused):
        script, log = tmp_path / "my cc", tmp_path / "log"
        refusals = "".join(f'case " $* " in *" {flag} "*) exit 1;; esac\n' for flag in refused)
        script.write_text(f'#!/bin/sh\necho "$*" >> "{log}"\n{refusals}exec cc "$@"\n')
        script.chmod(0o755)
        log.touch()
        monkeypatch.setenv("CC", str(script))
        return log

    return install


def python(code):
    prelude = "from idxc.runtime.cpu.toolchain import *\n"
    return subprocess.check_output([sys.executable, "-c", prelude + code], text=True, timeout=120)


def test_defines_and_flags_are_part_of_the_key(monkeypatch):
    assert [load_library(ANSWER, [f"VALUE={n}"]).answer() for n in (1, 2)] == [1, 2]
    for value in (3, 4):
        monkeypatch.setenv("IDXC_CFLAGS", f"-DVALUE={value}")
        assert load_library(ANSWER).answer() == value
    monkeypatch.delenv("IDXC_CFLAGS")
    monkeypatch.setenv("CC", "cc -DVALUE=5")
    assert load_library(ANSWER).answer() == 5


def test_with_a_warm_cache_no_compiler_runs_until_it_or_the_processor_changes(logged_compiler):
    log, code = logged_compiler(), f"print(load_library({ANSWER!r}, ['VALUE=7']).answer())"

    def runs(before=""):
        log.write_text("")
        assert python(before + code) == "7\n"
        return len(log.read_text().splitlines())

    assert [runs(), runs()] == [2, 0]  # a probe, and the kernel
    assert runs("cpu_info()['flags'] = 'another'\n") == 2
    os.utime(os.environ["CC"], (0, 0))
    assert runs() == 2


def test_threads_share_one_build(logged_compiler):
    log = logged_compiler()
    with ThreadPoolExecutor(8) as pool:
        libraries = set(pool.map(lambda _: load_library(ANSWER, ["VALUE=8"]), range(8)))
    assert len(libraries) == 1 and len(log.read_text().splitlines()) == 2


def test_a_child_can_build_what_its_parent_was_building_at_the_fork():
    code = f"""
import os, threading
from idxc.runtime.cpu import toolchain
find_toolchain()
inside, real, parent = threading.Event(), toolchain.cached_file, os.getpid()
def stalled(*arguments):
    if os.getpid() == parent:
        inside.set()
        threading.Event().wait()
    return real(*arguments)
toolchain.cached_file = stalled
build = lambda: load_library({ANSWER!r}, ["VALUE=9"])
threading.Thread(target=build, daemon=True).start()
inside.wait()
if os.fork() == 0:
    os._exit(build().answer())
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(code) == "9\n"


def test_without_openmp_there_is_one_thread_and_a_warning(logged_compiler):
    logged_compiler("-fopenmp", "-march=native")
    with pytest.warns(UserWarning, match="no OpenMP.*one thread"):
        assert load_library(THREADS).mask(3) == 1
    assert "-fopenmp-simd" in find_toolchain().flags


@pytest.mark.filterwarnings("ignore:.*no OpenMP")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_threads_are_numbered_rightly_beside_torchs(compiler, monkeypatch):
    import torch

    if shutil.which(compiler) is None:
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CC", compiler)
    assert torch.ones(1 << 20).sum() == 1 << 20  # starts torch's own pool
    assert load_library(THREADS).mask(3) == (0b111 if find_toolchain().has_openmp else 1)


NETWORK = """
!x = tensor<?x24xf32, #idx.dims<"N">>
!m = tensor<?x24xf32>
func.func @f(%x: !x, %src: tensor<?xi64>, %dst: tensor<?xi32>, %w: tensor<?x24x24xf32>) -> !x {
  %rows = idx.gather %x[%src] axis 0 : !m
  %bent = idx.tanh %rows : !m
  %sums = idx.scatter_add %x[%dst], %bent axis 0 : !x
  %y = idx.bmm %sums, %w "nk,nkf->nf" : !x
  func.return %y : !x
}"""


@pytest.mark.parametrize("compiler", ["clang", "no OpenMP"])
@pytest.mark.ci
def test_the_whole_product_works_with_another_compiler(
    compiler, logged_compiler, tmp_path, monkeypatch
):
    import numpy as np
    import torch

    if compiler == "no OpenMP":
        logged_compiler("-fopenmp")
    elif shutil.which(compiler):
        monkeypatch.setenv("CC", compiler)
    else:
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    x, w = torch.randn(500, 24), torch.randn(500, 24, 24)
    src, dst = torch.randint(500, (2, 100_000))  # enough for every thread to get some
    np.savez("in.npz", arg0=x, arg1=src, arg2=dst.int(), arg3=w)
    command = [sys.executable, "-m", "idxc", "run", "-", "--inputs", "in.npz", "-o", "out.npz"]
    process = subprocess.run(command, input=NETWORK, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("has no OpenMP") == (not find_toolchain().has_openmp)
    sums = x.double().index_add(0, dst, x.double()[src].tanh())
    wanted = torch.einsum("nk,nkf->nf", sums, w.double())
    np.testing.assert_allclose(np.load("out.npz")["out0"], wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("variable", "value", "complaint"),
    [
        ("CC", "no-such-cc -O2", "'no-such-cc', which CC names, was not found: install gcc"),
        ("CC", "false", "(?s)exited with status 1.*install gcc"),
        ("CC", "cc 'open", "cannot read CC"),
        ("PATH", "", "'cc' was not found: install gcc"),
    ],
)
def test_a_missing_compiler_is_named(variable, value, complaint, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(ToolchainError, match=complaint):
        load_library(ANSWER)


def test_a_full_disk_is_not_blamed_on_the_compiler(logged_compiler):
    logged_compiler()
    with pytest.raises(ToolchainError, match=r"too large.*IDXC_CACHE_DIR"), room_for(4000):
        find_toolchain()


@pytest.mark.parametrize("fault", ["full", "not a directory"])
def test_the_cache_stands_in_for_the_temporary_directory(fault, tmp_path, monkeypatch):
    temporary, script = tmp_path / "temporary", tmp_path / "cc"
    temporary.mkdir() if fault == "full" else temporary.touch()
    fill = 'case "$*" in */temporary/*) ulimit -f 8;; esac'
    script.write_text(f'#!/bin/sh\n{fill}\nexec cc "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    assert load_library(ANSWER, ["VALUE=10"]).answer() == 10


def test_a_failed_build_quotes_the_compiler():
    with pytest.raises(ToolchainError, match=r"(?s)the C compiler failed.*VALUE"):
        load_library(ANSWER)
