"""The kernel cache on disk."""

import errno
import os
import signal
import stat
import subprocess
import sys
import time

import pytest
from disks import room_for

from idxc.errors import ToolchainError
from idxc.runtime import cache
from idxc.runtime.cache import cache_directory, cached_file

UNKNOWN_USER = 54321


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IDXC_CACHE_DIR", str(tmp_path / "cache"))


class Writer:
    def __init__(self, contents=b"kernel"):
        self.contents, self.calls = contents, 0

    def __call__(self, path):
        self.calls += 1
        path.write_bytes(self.contents)


def python(code, **options):
    prelude = "import os, sys\nfrom idxc.runtime.cache import cached_file\n"
    return subprocess.Popen([sys.executable, "-c", prelude + code], **options)


def age(seconds):
    for path in cache_directory().iterdir():
        then = path.stat().st_mtime - seconds
        os.utime(path, (then, then))


def test_an_entry_is_built_once_for_each_key():
    build = Writer()
    keys = [(["a", "b"], ".so"), (["ab"], ".so"), (["a", "b"], ".py"), (["../../x\0"], ".so")]
    paths = {cached_file(key, suffix, build) for key, suffix in keys * 2}
    assert build.calls == len(paths) == len(keys)
    assert {path.parent for path in paths} == {cache_directory()}


def test_the_cache_is_private_whatever_the_umask():
    previous = os.umask(0)
    try:
        directory = cached_file(["k"], ".so", Writer()).parent
    finally:
        os.umask(previous)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert stat.S_IMODE(directory.parent.stat().st_mode) == 0o700
    directory.chmod(0o777)
    cached_file(["k"], ".so", Writer())
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


@pytest.mark.parametrize("fault", ["link", "open parent", "other owner", "file"])
def test_a_directory_that_is_not_the_users_own_is_not_read(fault, tmp_path, monkeypatch):
    directory = cached_file([fault], ".so", Writer(b"planted")).parent
    if fault == "link":
        directory.symlink_to(directory.rename(tmp_path / "elsewhere"))
    elif fault == "open parent":
        directory.parent.chmod(0o777)
    elif fault == "other owner":
        other = os.geteuid() + 1
        directory.rename(directory.with_name(f"user-{other}"))
        monkeypatch.setattr(os, "geteuid", lambda: other)
    else:
        (tmp_path / "file").touch()
        monkeypatch.setenv("IDXC_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="set IDXC_CACHE_DIR"):
        assert cached_file([fault], ".so", Writer()).read_bytes() == b"kernel"


@pytest.mark.parametrize("damage", ["truncate", "flip", "remove", "checksum"])
def test_a_corrupt_entry_is_built_again(damage):
    path = cached_file(["k"], ".so", Writer())
    if damage == "remove":
        path.unlink()
    elif damage == "checksum":
        path.with_name(path.name + ".sha256").write_bytes(b"\xff")
    else:
        path.write_bytes(b"ker" if damage == "truncate" else b"kernal")
    build = Writer()
    assert cached_file(["k"], ".so", build).read_bytes() == b"kernel" and build.calls == 1


def test_a_kill_in_mid_write_leaves_no_entry_and_is_tidied_later(monkeypatch):
    code = "cached_file(['k'], '.so', lambda p: (p.write_text('ker'), os.kill(os.getpid(), 9)))"
    assert python(code).wait() == -signal.SIGKILL
    assert len(list(cache_directory().iterdir())) == 1
    age(2 * 3600)
    assert cached_file(["k"], ".so", Writer()).read_bytes() == b"kernel"
    assert not any(path.is_dir() for path in cache_directory().iterdir())


def test_racing_processes_all_get_whole_files():
    code = """
sys.stdin.read()
for key in range(60):
    path = cached_file([str(key)], '.so', lambda p: p.write_bytes(b'%08d' % os.getpid() * 9999))
    data = path.read_bytes()
    assert data == data[:8] * 9999
"""
    racers = [python(code, stdin=subprocess.PIPE) for _ in range(4)]
    for racer in racers:
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0] * 4
    assert len(list(cache_directory().iterdir())) == 2 * 60


def test_a_failed_build_leaves_nothing():
    def build(path):
        path.write_text("half")
        raise ToolchainError("no")

    with pytest.raises(ToolchainError, match="no"):
        cached_file(["k"], ".so", build)
    assert not list(cache_directory().iterdir())


def test_a_full_disk_costs_only_the_keeping():
    def build(path):
        path.write_bytes(b"ker")
        if cache_directory() in path.parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_bytes(b"kernel")

    with pytest.warns(UserWarning, match="No space left"):
        assert cached_file(["full"], ".so", build).read_bytes() == b"kernel"
    assert not list(cache_directory().iterdir())


def test_with_no_room_anywhere_the_error_has_a_remedy():
    with pytest.raises(ToolchainError, match=r"File too large.*IDXC_CACHE_DIR"), room_for(3):
        cached_file(["nowhere"], ".so", Writer())
    assert not list(cache_directory().iterdir())


@pytest.mark.parametrize("mode", [0o500, 0o555], ids=oct)
def test_a_read_only_cache_still_serves(mode):
    code = f"""
import pathlib, tempfile, warnings
if os.geteuid() == 0:  # permissions would not stop root
    os.setuid({UNKNOWN_USER})
tempfile.tempdir = "/tmp"
with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(record=True) as caught:
    os.environ["IDXC_CACHE_DIR"] = root
    kept = cached_file(["old"], ".so", pathlib.Path.touch)
    kept.parent.chmod({mode})
    assert cached_file(["old"], ".so", None) == kept and not caught
    new = cached_file(["new"], ".so", pathlib.Path.touch)
    assert new.exists() and new.parent != kept.parent
    assert "Permission denied" in str(caught[0].message)
"""
    assert python(code).wait() == 0


@pytest.mark.parametrize(
    ("variable", "value"), [("IDXC_CACHE_DIR", "~no-such-user/c"), ("XDG_CACHE_HOME", "relative")]
)
@pytest.mark.filterwarnings("ignore:.*no such home directory")
def test_no_cache_strays_into_the_working_directory(variable, value, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.delenv("IDXC_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, value)
    assert cached_file(["k"], ".so", Writer()).read_bytes() == b"kernel"
    assert not os.listdir()


def test_the_longest_unused_go_first_and_other_files_stay(monkeypatch):
    monkeypatch.setenv("IDXC_CACHE_MB", "1")
    build = Writer(bytes(100_000))
    favourite = cached_file(["favourite"], ".so", build)
    (cache_directory() / "notes.txt").write_text("mine")
    for key in range(30):
        age(60)
        assert cached_file(["favourite"], ".so", build) == favourite
        cached_file([str(key)], ".so", build)
        assert sum(path.stat().st_size for path in cache_directory().iterdir()) <= 1 << 20
    assert build.calls == 31 and (cache_directory() / "notes.txt").exists()


def test_an_entry_in_use_outlives_the_limit(monkeypatch):
    monkeypatch.setenv("IDXC_CACHE_MB", "0")
    now = time.time()
    monkeypatch.setattr(cache.time, "time", lambda: now)
    paths = [cached_file([key], ".so", Writer()) for key in "ab"]
    assert all(path.exists() for path in paths)


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("IDXC_CACHE_MB", "lots")
    with pytest.raises(ToolchainError, match="IDXC_CACHE_MB"):
        cached_file(["k"], ".so", Writer())
