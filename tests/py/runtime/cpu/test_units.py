"""Kernels that are built together are found apart, and give the same bits."""

import torch

import idxc
from idxc.frontend.partition import regions
from idxc.runtime.cpu import driver, toolchain, units


def chain(x, index):
    for scale in (2.0, 3.0, 5.0, 7.0, 11.0, 13.0):
        x = torch.zeros_like(x).index_add(0, index, x[index.flip(0)] * scale + 1) / scale
    return x


def test_kernels_share_builds_and_keep_their_own_keys(tmp_path, monkeypatch):
    def run(folder, most):
        builds = []
        monkeypatch.setenv("IDXC_CACHE_DIR", str(tmp_path / folder))
        monkeypatch.setattr(units, "MAX_KERNELS", most)
        monkeypatch.setattr(regions, "_remembered", {})
        monkeypatch.setattr(toolchain, "_libraries", {})
        monkeypatch.setattr(toolchain, "compile_c", lambda *a: builds.append(a[0]) or build(*a))
        result = idxc.compile(lambda *given: chain(*given), pure=True)(x, index)
        return result, sum("idx_run_members(members" in source for source in builds)

    build, x, index = toolchain.compile_c, torch.randn(9, 5), torch.randint(9, (9,))
    monkeypatch.setattr(driver, "thread_count", lambda: 1)
    (apart, each), (together, few), (again, none) = run("a", 1), run("b", 6), run("b", 1)
    torch.testing.assert_close(apart, chain(x, index))
    assert torch.equal(apart, together) and torch.equal(apart, again)
    assert none == 0 < few < each
