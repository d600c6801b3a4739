"""Compiled folders: they round-trip, are replaced whole, and are refused when damaged."""

import copy
import fcntl
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import pytest
from disks import room_for
from paths import EXAMPLES, SAVED

import idxc
from idxc.errors import ArgumentError, ArtifactError
from idxc.pipeline import compile_module
from idxc.program import folder
from idxc.program.folder import read_program, write_program
from idxc.source import read_module
from idxc.targets import find_target


def compiled(name, target="cpu", **flags):
    return compile_module(read_module(EXAMPLES / f"{name}.mlir"), find_target(target), **flags)


@pytest.fixture(scope="module")
def gcn():
    return compiled("gcn", grad=True, jvp=True)


@pytest.fixture(scope="module")
def other():
    return compiled("getindex")


@pytest.fixture
def written(gcn, tmp_path):
    write_program(gcn, tmp_path / "out")
    return tmp_path / "out"


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def rewrite(directory, change):
    """Changes the manifest and mends its checksum, so that only validation can object."""
    manifest = json.loads((directory / "manifest.json").read_text())
    change(manifest)
    manifest["sha256"] = folder.checksum(manifest["program"])
    (directory / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("target", ["cpu", "triton", "hip"])
@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.mlir")))
def test_each_example_compiles_with_its_gradient_and_reads_back(name, target, tmp_path):
    program = compiled(name, target, grad=True)
    write_program(program, tmp_path / "deep" / "out")
    assert program.gradients and read_program(tmp_path / "deep" / "out") == program
    suffix = {"cpu": ".c", "triton": ".py", "hip": ".hip"}[target]
    files = {path.suffix: path for path in (tmp_path / "deep" / "out").iterdir()}
    assert set(files) - {".h"} == {".json", ".mlir", suffix}
    again = compile_module(read_module(files[".mlir"]), find_target(target), grad=True)
    assert [kernel.code for kernel in again.kernels] == [kernel.code for kernel in program.kernels]


def test_a_checkout_on_windows_does_no_harm(gcn, written):
    for path in written.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_program(written) == gcn


def test_writing_again_removes_only_idxcs_own_files(other, written, tmp_path):
    edited = next(written.glob("*.c"))
    theirs = {"notes.c": b"mine", "kernel_0123456789ab.c": b"mine", edited.name: b"tuned"}
    for name, data in theirs.items():
        (written / name).write_bytes(data)
    write_program(other, written)
    write_program(other, tmp_path / "fresh")
    assert contents(written) == theirs | contents(tmp_path / "fresh")


def test_someone_elses_files_are_not_replaced(other, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(ArtifactError, match="is not idxc's"):
        write_program(other, tmp_path)
    with pytest.raises(ArtifactError, match="is not a folder"):
        write_program(other, tmp_path / "manifest.json")
    assert contents(tmp_path) == {"manifest.json": b'{"name": "my web app"}'}


def test_the_folder_is_whole_at_every_step_and_after_a_failure(gcn, other, written, monkeypatch):
    before, replace = contents(written), os.replace

    def fail_last(source, destination):
        assert read_program(written) == gcn
        if Path(destination).name == "manifest.json":
            raise OSError(28, "No space left on device")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", fail_last)
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0)  # this thread holds the writer's lock
    for destination in (written, written.with_name("new")):
        with pytest.raises(ArtifactError, match="No space left"):
            write_program(other, destination)
    assert contents(written) == before and list(written.parent.iterdir()) == [written]


def test_a_full_disk_leaves_what_was_there(other, written):
    before = contents(written)
    for destination in (written, written.with_name("new")):
        with pytest.raises(ArtifactError, match=f"{destination}: File too large"), room_for(500):
            write_program(other, destination)
    assert contents(written) == before and list(written.parent.iterdir()) == [written]


def test_a_writer_waits_for_a_reader(gcn, other, written, monkeypatch):
    decode, writes = folder._decode, []

    def between_manifest_and_kernels(manifest):
        writes.append(pool.submit(write_program, other, written))
        wait(writes, timeout=0.3)
        return decode(manifest)

    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(folder, "_decode", between_manifest_and_kernels)
        assert read_program(written) == gcn
        writes[0].result()
    assert read_program(written) == other


def test_someone_elses_lock_only_delays(other, written, monkeypatch):
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0.01)
    fcntl.flock(handle := os.open(written, os.O_RDONLY), fcntl.LOCK_EX)
    write_program(other, written)
    assert read_program(written) == other
    os.close(handle)


def test_a_manifest_too_large_to_load_is_not_written(gcn, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "MAX_MANIFEST_BYTES", 1000)
    with pytest.raises(ArtifactError, match="larger than the limit"):
        write_program(gcn, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_folder_is_given_by_its_path_or_its_manifests(gcn, written):
    assert read_program(written / "manifest.json") == gcn
    with pytest.raises(ArtifactError, match=r"it is a file.*idxc\.compile"):
        read_program(EXAMPLES / "gcn.mlir")
    with pytest.raises(ArgumentError, match="not by a NoneType"):
        read_program(None)


def test_a_later_format_is_refused(written):
    later = folder.FORMAT_VERSION + 1
    rewrite(written, lambda manifest: manifest.update(format_version=later, program="new layout"))
    with pytest.raises(ArtifactError, match=f"version {later}, which is newer.*upgrade idxc"):
        read_program(written)


@pytest.mark.parametrize("version", range(1, folder.FORMAT_VERSION + 1))
def test_a_folder_of_each_format_still_runs(version, monkeypatch):
    """Each has examples/gcn.mlir. Never compile them again: users cannot be made to."""
    import torch

    monkeypatch.setattr("idxc.runtime.cpu.plans.MIN_PAYLOAD_ENTRIES", 0)
    x, weight, (src, dst) = torch.randn(9, 64), torch.rand(900), torch.randint(9, (2, 900))
    loaded = idxc.load(SAVED / "folders" / str(version))
    found = loaded(x, src, dst, weight)
    if version >= 4:
        assert torch.equal(loaded.cumulated(x), x.cumsum(0))
    if version >= 5:
        assert torch.equal(loaded.smallest(weight, torch.tensor(3)), weight.sort().values[:3])
    wanted = torch.zeros_like(x).index_add(0, dst, x[src] * weight[:, None])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_folder_holds_its_module_and_never_removes_it_as_an_input(gcn, written):
    [module] = written.glob("module_*.mlir")
    again = compile_module(read_module(module), find_target("cpu"), grad=True, jvp=True)
    assert again.functions == gcn.functions
    write_program(replace(again, module=again.module + "\n"), written, [str(module)])
    assert module.exists() and len(list(written.glob("*.mlir"))) == 2


DAMAGE = {
    "removed": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "binary": lambda path: path.write_bytes(bytes(range(256))),
    "nested": lambda path: path.write_text("[" * 100_000),
    "one digit": lambda path: path.write_text(path.read_text().replace("64", "65")),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("pattern", ["manifest.json", "*.c", "*.h", "*.mlir"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_and_writing_again_mends_it(damage, pattern, gcn, written):
    path = next(path for path in sorted(written.glob(pattern)) if "64" in path.read_text())
    DAMAGE[damage](path)
    with pytest.raises(ArtifactError, match=path.name):
        read_program(written)
    if not path.is_dir():
        write_program(gcn, written)
        assert read_program(written) == gcn


@pytest.mark.parametrize(
    ("field", "value"), [("source", "../secret.c"), ("name", "../x"), ("suffix", "/../x.so")]
)
def test_a_manifest_cannot_point_outside_its_folder(field, value, written):
    rewrite(written, lambda manifest: manifest["program"]["kernels"][0].update({field: value}))
    with pytest.raises(ArtifactError, match="cannot be a kernel's"):
        read_program(written)


def places(node):
    keys = list(node) if isinstance(node, dict) else range(len(node))
    for key in keys:
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize("count", [150, pytest.param(4000, marks=pytest.mark.long)])
def test_a_mutant_manifest_is_refused_or_else_is_well_formed(count, written, tmp_path):
    rng, original = random.Random(count), (written / "manifest.json").read_text()
    odd = [None, True, -1, 999, 2**70, 0.5, "", "M", "exit()", "N//0", "f32", [], [[]], {}]

    def mutate(manifest):
        everywhere = list(places(manifest["program"]))
        (node, key), (donor, donor_key) = rng.choice(everywhere), rng.choice(everywhere)
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = copy.deepcopy(rng.choice([donor[donor_key], rng.choice(odd)]))

    refused = 0
    for _ in range(count):
        (written / "manifest.json").write_text(original)
        rewrite(written, mutate)
        try:
            program = read_program(written)
        except ArtifactError as error:
            assert str(written) in str(error)
            refused += 1
            continue
        write_program(program, tmp_path / "again")
        assert read_program(tmp_path / "again") == program
        shutil.rmtree(tmp_path / "again")
    assert refused > count // 2
