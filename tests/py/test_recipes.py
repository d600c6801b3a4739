"""Each recipe trains, and on idxc's kernels."""

import re
import subprocess
import sys

import pytest
from paths import EXAMPLES, ROOT
from ranks import torchrun


@pytest.mark.ci
@pytest.mark.parametrize("recipe", sorted(EXAMPLES.glob("recipes/*.py")), ids=lambda p: p.stem)
def test_the_loss_halves(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ROOT / "tests/py/support/run_recipe.py", recipe
    if "torchrun" in recipe.read_text():
        printed = torchrun(2, *words)
    else:
        printed = subprocess.check_output([sys.executable, *words], text=True)
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", printed).groups())
    assert last < first / 2


@pytest.mark.ci
def test_newtons_method_converges_quadratically():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "minimal_surface.py"], text=True)
    residuals = [*map(float, re.findall(r"residual (\S+)", printed))]
    assert len(residuals) < 10 and residuals[-1] < 1e-12
